// What a convolution's kernels are built for. The gradients describe their own convolutions in these terms.
#pragma once

#include "wavesmith/kernels/epilogue.hpp"
#include "wavesmith/operator/operator.hpp"

namespace wavesmith::kernels {

// How the filter moves along one axis. Tap t of output o reads input o · stride + t · dilation − pad_before.
// Negative padding crops the input.
struct ConvWindow {
  int taps = 1;
  int stride = 1;
  int dilation = 1;
  int pad_before = 0;
  int pad_after = 0;

  [[nodiscard]] std::int64_t span() const { return std::int64_t{taps - 1} * dilation + 1; }
  [[nodiscard]] bool is_pointwise() const {
    return taps == 1 && stride == 1 && pad_before == 0 && pad_after == 0;
  }
};

enum class ImageLayout : std::uint8_t {
  strided,        // Any strides, as NCHW has.
  channels_last,  // The channels have a stride of 1.
  dense,          // NHWC without gaps, so it is also a matrix with a row for each pixel.
};

// What a kernel may assume of a tensor [images, channels, height, width]. A filter counts as an image.
struct ImageFormat {
  ImageLayout layout = ImageLayout::strided;
  // Each group's channels are whole, aligned vectors of this many elements, up to 16 bytes.
  int vector = 1;
  // No stride is negative, and it spans less than 2 GiB, so offsets fit 32 bits.
  bool is_narrow = false;

  // The tensor needs no memory.
  static ImageFormat of(const Tensor& image, Scalar element, std::int64_t groups);
  [[nodiscard]] std::string to_string() const;
};

// In the order of the attribute's choices.
enum class ConvActivation : std::uint8_t { none, relu, gelu, gelu_tanh, silu };
Epilogue epilogue_of(ConvActivation activation);

// The batch, the height and the width are known only at run time.
struct ConvProblem {
  Scalar element = bf16;  // Of x and w.
  Scalar result = bf16;
  std::optional<Scalar> bias = {};
  ConvActivation activation = ConvActivation::none;
  bool tf32 = false;
  int groups = 1;
  int group_channels = 1;
  int group_filters = 1;
  ConvWindow down = {};
  ConvWindow across = {};
  ImageFormat x = {};
  ImageFormat w = {};
  ImageFormat y = {};
  std::int64_t pixels = 0;       // Of y, in all its images. It only guides the choice of a configuration.
  bool has_narrow_copy = false;  // Of x, if it is copied. See the function of that name.
  // `ConvTensors::w` is [groups, height, width, group_channels, group_filters], with the taps in reverse.
  // Each tap is a matrix of whole vectors, which the GEMM loads where it lies. Several taps need TMA.
  bool w_is_matrix = false;

  [[nodiscard]] int channels() const { return groups * group_channels; }
  [[nodiscard]] int filters() const { return groups * group_filters; }
  [[nodiscard]] int taps() const { return down.taps * across.taps; }
  [[nodiscard]] int full_vector() const { return 16 / byte_size(element); }
  [[nodiscard]] bool is_pointwise() const { return down.is_pointwise() && across.is_pointwise(); }
  [[nodiscard]] bool is_depthwise() const { return group_channels == 1 && groups > 1; }
};

// A convolution's tensors in a bundle, each with four axes in the order of NCHW.
struct ConvTensors {
  // Of the main kernel. The variant's definitions start with it, so a variant may hold several convolutions.
  std::string name;
  BundleView x;
  BundleView w;
  BundleView y;
  std::string bias = "null";
};

// Whether x is copied before it is convolved, and the copy is narrow.
bool has_narrow_copy(const ConvProblem& problem, const Tensor& x, std::int64_t out_width);

// All of a parameter with four axes.
BundleView whole_image(const std::string& parameter);
Formula pixels_in(const BundleView& image);

Settings without_option(const Settings& configuration, std::string_view option);

// Refuses a run whose image does not have the format. `what` names it in the message.
void require_format(BundleVariant& variant, const BundleView& image, const ImageFormat& format,
                    Scalar element, const std::string& what);

// A convolution by whichever kernels suit it: the direct one for narrow groups, and otherwise an implicit
// GEMM, before which x and w are copied if they must be. It takes any strides, negative ones too.
std::vector<Candidate> rank_convolution(const RankRequest& request, const ConvProblem& problem);
// Appends the launches, and extends the workspace.
void add_convolution(BundleVariant& variant, const Target& target, const ConvProblem& problem,
                     const Settings& configuration, const ConvTensors& tensors);

}  // namespace wavesmith::kernels
