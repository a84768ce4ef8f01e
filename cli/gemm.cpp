#include <algorithm>

#include "commands.hpp"
#include "io/npy.hpp"
#include "messages.hpp"
#include "precision.hpp"
#include "rounding.hpp"
#include "wavesmith/kernels/measure.hpp"

namespace wavesmith::cli {
namespace {

// An input file whose header has been read.
struct MatrixFile {
  MatrixFile(const std::string& path, std::optional<Scalar> dtype)
      : file(path), header(with_known_type(read_npy_header(file), dtype, path)) {
    if (header.extents.size() == 2 || is_batch()) return;
    refuse("\"{}\" has shape {}, and a matrix has 2 axes, or 3 as a batch.\n  Reshape it.", path,
           tuple_text(header.extents));
  }

  [[nodiscard]] bool is_batch() const { return header.extents.size() == 3; }
  [[nodiscard]] std::int64_t batches() const { return is_batch() ? header.extents[0] : 1; }
  [[nodiscard]] std::int64_t rows() const { return header.extents.rbegin()[1]; }
  [[nodiscard]] std::int64_t columns() const { return header.extents.back(); }
  [[nodiscard]] double elements() const { return static_cast<double>(element_count(header.extents)); }

  InputFile file;
  NpyHeader header;
};

struct Problem {
  Shape shape;
  bool is_batch = false;
  GemmArguments arguments;               // Each tensor has three axes.
  std::vector<NpyArray> originals = {};  // For --verify, if A or B was rounded.
};

void check_usage(const GemmRequest& request) {
  const std::size_t files = request.input_paths.size();
  if (request.shape && files > 0) refuse("--shape stands in for the input files, so give one or the other.");
  if (request.shape) return;
  if (files != 2) refuse("gemm takes two input files, A.npy and B.npy, or --shape MxNxK; it got {}.", files);
  if (!request.output_path && !request.verify) refuse("gemm needs -o C.npy, to say where the product goes.");
}

// As in NumPy's matmul, a lone matrix meets every one of a batch.
Shape shape_of_product(const MatrixFile& a, const MatrixFile& b) {
  const auto mismatch = [&](std::string_view rule) {
    refuse("the shapes do not match: \"{}\" is {} and \"{}\" is {}.\n  {}", a.file.path(),
           tuple_text(a.header.extents), b.file.path(), tuple_text(b.header.extents), rule);
  };
  if (a.columns() != b.rows()) {
    mismatch(fmt::format("A is MxK and B is KxN, but A has {} columns and B has {} rows.{}", a.columns(),
                         b.rows(), a.columns() == b.columns() ? " If B is NxK, save B.T instead." : ""));
  }
  if (a.batches() != b.batches() && a.batches() != 1 && b.batches() != 1)
    mismatch("The batch sizes must be equal, or one of them 1.");
  return {a.rows(), b.columns(), a.columns(), a.batches() == 1 ? b.batches() : a.batches()};
}

Formats formats_for(const GemmRequest& request, const Device& device, const std::vector<MatrixFile>& files) {
  Scalar own = files.empty() ? bf16 : common_type(files[0].header.element, files[1].header.element);
  if (device.target().fp8_mismatch(own)) own = f16;  // It holds every fp8 exactly.
  const Scalar input = request.dtype.value_or(own);
  return {input, request.out_dtype.value_or(usual_output(input))};
}

// The steps run one after another, so the host holds the device's buffers, if it is simulating, and the
// copies of the greediest step.
void check_memory(const GemmRequest& request, const Formats& formats, const Device& device,
                  const Shape& shape, double input_elements, double file_bytes) {
  const double inputs = input_elements * byte_size(formats.input);
  const double output = shape.c_elements() * byte_size(formats.output);
  const double loading = request.shape ? 0 : 2 * file_bytes + inputs;
  const double verifying = request.verify ? file_bytes + inputs + output : 0;
  const double saving = request.output_path ? output * (formats.output == bf16 ? 3 : 1) : 0;
  require_host_memory((device.is_simulated() ? inputs + output : 0) + std::max({loading, verifying, saving}),
                      fmt::format("a {} product", shape.to_string()));
}

Tensor allocate_output(const Device& device, Scalar element, const Shape& shape) {
  const std::vector<std::int64_t> extents = {shape.batches, shape.m, shape.n};
  return Tensor::dense(device.allocate(element, element_count(extents)), extents);
}

// The elements stay in the file's order, and the strides say what that is.
Tensor upload(const Device& device, const MatrixFile& matrix, const NpyArray& array, Scalar element,
              std::int64_t batches) {
  const std::vector<std::byte> bytes = round_elements(array, element, matrix.file.path());
  const Buffer buffer = device.allocate(element, std::ssize(bytes) / byte_size(element));
  buffer.write(bytes);
  const std::vector<std::int64_t> strides = matrix.header.strides();
  return {buffer,
          {batches, matrix.rows(), matrix.columns()},
          {matrix.batches() == 1 ? 0 : strides[0], strides.rbegin()[1], strides.back()}};
}

Problem problem_from_files(const GemmRequest& request, const Formats& formats, const Device& device,
                           MatrixFile& a, MatrixFile& b) {
  const Shape shape = shape_of_product(a, b);
  check_memory(request, formats, device, shape, a.elements() + b.elements(),
               a.elements() * byte_size(a.header.element) + b.elements() * byte_size(b.header.element));
  std::vector<NpyArray> arrays;
  for (MatrixFile* matrix : {&a, &b}) {
    arrays.push_back(read_npy_data(matrix->file, matrix->header));
    if (!request.dtype) require_exact_in_f64(arrays.back(), matrix->file.path());
  }
  if (!request.dtype && !is_float(a.header.element) && !is_float(b.header.element))
    require_exact_product(arrays[0], arrays[1]);
  Problem problem{shape,
                  a.is_batch() || b.is_batch(),
                  {.a = upload(device, a, arrays[0], formats.input, shape.batches),
                   .b = upload(device, b, arrays[1], formats.input, shape.batches),
                   .c = allocate_output(device, formats.output, shape)}};
  if (request.verify && request.dtype) problem.originals = std::move(arrays);
  return problem;
}

Problem random_problem(const GemmRequest& request, const Formats& formats, const Device& device,
                       const Shape& shape) {
  check_memory(request, formats, device, shape, shape.a_elements() + shape.b_elements(), 0);
  // If the chip cannot run the product, its message says more than that of the kernel that fills the inputs.
  gemm_kernel(device.target(), GemmSpec::dense(shape.m, shape.n, shape.k, formats.input, formats.output),
              request.options);
  const RandomFill random(device, formats.input);
  const auto matrix = [&](std::int64_t rows, int sequence) {
    const std::vector<std::int64_t> extents = {1, rows, shape.k};
    return Tensor::dense(random.make(element_count(extents), sequence), extents);
  };
  return {shape,
          false,
          {.a = matrix(shape.m, 0),
           .b = matrix(shape.n, 1).transposed(),
           .c = allocate_output(device, formats.output, shape)}};
}

// NumPy has no bf16, which is the upper half of an f32.
std::vector<std::byte> widened_to_f32(const std::vector<std::byte>& halves) {
  std::vector<std::byte> words(2 * halves.size());
  for (std::size_t i = 0; i < halves.size(); i += 2) std::copy_n(&halves[i], 2, &words[2 * i + 2]);
  return words;
}

void save(const OutputFile& file, const Problem& problem) {
  const Tensor& c = problem.arguments.c;
  std::vector<std::byte> bytes(c.buffer.bytes());
  c.buffer.read(bytes);
  if (c.buffer.element() == bf16) bytes = widened_to_f32(bytes);
  write_npy(file, c.buffer.element() == bf16 ? f32 : c.buffer.element(),
            {c.extents.begin() + (problem.is_batch ? 0 : 1), c.extents.end()}, bytes);
}

}  // namespace

GemmResult run(const GemmRequest& request) {
  check_usage(request);
  std::vector<MatrixFile> files;
  for (const std::string& path : request.input_paths) files.emplace_back(path, request.dtype);
  const std::optional<OutputFile> output(request.output_path);
  const Device device = open_device(request.device);
  const Formats formats = formats_for(request, device, files);
  const Problem problem = request.shape ? random_problem(request, formats, device, *request.shape)
                                        : problem_from_files(request, formats, device, files[0], files[1]);

  const GemmPlan plan(device, GemmSpec::of(problem.arguments), request.options);
  // NaN, so that an element that the kernel misses cannot pass for a result.
  device.wrap_stream().fill(problem.arguments.c.buffer, 0xFF);
  GemmResult result = {device.name(), problem.shape, formats, plan.options()};
  if (request.device.check) {
    result.check = run_checked(device, plan, problem.arguments, request.device.profile);
  } else {
    plan.run(problem.arguments);
    device.synchronize();
  }

  if (request.verify && !result.failed())
    result.verification = verify_product(device, problem.arguments, problem.originals);
  if (result.failed()) {
    note("wavesmith: the {} failed, so nothing was saved.", result.verification ? "verification" : "check");
  } else if (output) {
    save(*output, problem);
    result.output_path = request.output_path;
  }
  return result;
}

}  // namespace wavesmith::cli
