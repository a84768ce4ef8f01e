// The C interface in the full library. tests/hip runs a C program on the small one.
#include <cmath>
#include <thread>

#include "common/devices.hpp"
#include "common/scratch_folder.hpp"
#include "wavesmith/wavesmith.h"

namespace wavesmith::test {
namespace {

using testing::Each;
using testing::HasSubstr;

class CInterface : public OnDevice {
 protected:
  void SetUp() override {
    OnDevice::SetUp();
    if (!IsSkipped()) {
      ASSERT_EQ(wavesmith_device_open(GetParam().c_str(), &handle_), WAVESMITH_OK);
    }
  }
  // The device goes first, since any order is allowed.
  void TearDown() override {
    wavesmith_device_free(handle_);
    wavesmith_plan_free(plan_);
    for (wavesmith_buffer* buffer : buffers_) wavesmith_buffer_free(buffer);
  }

  wavesmith_tensor filled(Scalar element, const std::vector<std::int64_t>& extents, double value) {
    const Tensor dense = Tensor::dense({}, extents);
    const std::vector<double> values(dense.strides[0] * extents[0], value);
    const std::vector<std::byte> bytes = encode(element, values);
    wavesmith_buffer*& buffer = buffers_.emplace_back();
    EXPECT_EQ(wavesmith_buffer_allocate(handle_, static_cast<int>(element), std::ssize(values), &buffer),
              WAVESMITH_OK);
    EXPECT_EQ(wavesmith_buffer_write(buffer, bytes.data(), bytes.size()), WAVESMITH_OK);
    wavesmith_tensor tensor = {buffer, static_cast<int>(extents.size())};
    std::ranges::copy(extents, tensor.extents);
    std::ranges::copy(dense.strides, tensor.strides);
    return tensor;
  }

  static std::vector<double> values_of(const wavesmith_tensor& tensor, Scalar element) {
    std::vector<std::byte> bytes(tensor.extents[0] * tensor.strides[0] * byte_size(element));
    EXPECT_EQ(wavesmith_buffer_read(tensor.buffer, bytes.data(), bytes.size()), WAVESMITH_OK);
    return decode(element, bytes);
  }

  // The message of a call that was refused, else "".
  static std::string refusal(wavesmith_status status) {
    return status == WAVESMITH_OK ? "" : std::to_string(status) + ": " + wavesmith_last_error();
  }

  wavesmith_device* handle_ = nullptr;
  wavesmith_plan* plan_ = nullptr;
  std::vector<wavesmith_buffer*> buffers_;
};

TEST_P(CInterface, AGraphReplaysItsWorkOnASliceOfABuffer) {
  const wavesmith_tensor whole = filled(f32, {3, 8}, 2);
  wavesmith_buffer* row = nullptr;
  EXPECT_THAT(refusal(wavesmith_buffer_slice(whole.buffer, 20, 8, &row)), HasSubstr("has no 8 elements"));
  ASSERT_EQ(refusal(wavesmith_buffer_slice(whole.buffer, 8, 8, &row)), "");
  buffers_.push_back(row);
  wavesmith_stream* stream = nullptr;
  ASSERT_EQ(refusal(wavesmith_stream_create(handle_, &stream)), "");
  struct Work {
    wavesmith_plan* plan;
    wavesmith_norm_arguments arguments;
    void* stream;
  } work = {nullptr,
            {.x = {row, 2, {1, 8}, {8, 1}}, .y = {row, 2, {1, 8}, {8, 1}}},
            wavesmith_stream_native(stream)};
  ASSERT_EQ(refusal(wavesmith_norm_plan(handle_, &work.arguments, WAVESMITH_SOFTMAX, &plan_)), "");
  const auto enqueue = [](void* context) {
    const Work& own = *static_cast<Work*>(context);
    return wavesmith_norm_run(own.plan, &own.arguments, own.stream);
  };

  wavesmith_graph* graph = nullptr;
  EXPECT_THAT(refusal(wavesmith_graph_capture(handle_, work.stream, enqueue, &work, &graph)),
              HasSubstr("`plan` is null"));
  work.plan = plan_;
  EXPECT_THAT(refusal(wavesmith_graph_capture(handle_, nullptr, enqueue, &work, &graph)),
              HasSubstr("the default stream"));
  ASSERT_EQ(refusal(wavesmith_graph_capture(handle_, work.stream, enqueue, &work, &graph)), "");
  std::vector<double> expected(24, 2);
  EXPECT_EQ(values_of(whole, f32), expected);
  ASSERT_EQ(refusal(wavesmith_graph_launch(graph, work.stream)), "");
  std::fill_n(expected.begin() + 8, 8, 0.125);
  EXPECT_EQ(values_of(whole, f32), expected);
  wavesmith_graph_free(graph);
  wavesmith_stream_free(stream);
}

TEST_P(CInterface, ABundleTakesItsArgumentsByName) {
  if (GetParam().starts_with("sim:")) {  // A bundle is machine code.
    wavesmith_device_free(handle_);
    ASSERT_EQ(refusal(wavesmith_device_open("emu:gfx950", &handle_)), "");
  }
  const wavesmith_tensor x = filled(f32, {2, 8}, 3), y = filled(f32, {2, 8}, 0);
  std::vector<wavesmith_named_argument> list = {
      {"epsilon", WAVESMITH_REAL, 0, 7},
      {.name = "weight", .kind = WAVESMITH_TENSOR, .tensor = filled(f32, {8}, 4)},
      {.name = "bias", .kind = WAVESMITH_TENSOR},
      {.name = "y", .kind = WAVESMITH_TENSOR, .tensor = y},
      {.name = "x", .kind = WAVESMITH_TENSOR, .tensor = x}};
  const ScratchFolder folder;
  const std::string path = folder / "norm";
  ASSERT_EQ(refusal(wavesmith_operator_save_bundle(wavesmith_device_target(handle_), "rms_norm", list.data(),
                                                   list.size(), nullptr, path.c_str())),
            "");
  wavesmith_bundle* bundle = nullptr;
  ASSERT_EQ(refusal(wavesmith_bundle_open(handle_, path.c_str(), &bundle)), "");
  const auto run = [&](std::size_t count) {
    return refusal(wavesmith_bundle_run_named(bundle, list.data(), count, nullptr, nullptr));
  };
  EXPECT_EQ(run(5), "");
  EXPECT_THAT(values_of(y, f32), Each(testing::DoubleNear(3, 1e-5)));
  EXPECT_THAT(run(4), HasSubstr("needs \"x\""));
  list.push_back(list.back());
  EXPECT_THAT(run(6), HasSubstr("\"x\" is given twice"));
  list.back().name = "z";
  EXPECT_THAT(run(6), HasSubstr("has no parameter \"z\""));
  list[1].tensor.strides[0] = 0;
  EXPECT_THAT(run(5), HasSubstr("\"weight\" must be contiguous"));
  wavesmith_bundle_free(bundle);
}

TEST_P(CInterface, RunsAGemmInAnotherSizeThanWasPlanned) {
  wavesmith_gemm_arguments arguments = {.a = filled(bf16, {16, 64}, 1),
                                        .b = filled(bf16, {64, 32}, 2),
                                        .c = filled(f32, {16, 32}, 0),
                                        .bias = filled(f32, {32}, 5).buffer,
                                        .residual = filled(f32, {16, 32}, 100)};
  ASSERT_EQ(refusal(wavesmith_gemm_plan(handle_, &arguments, WAVESMITH_RESIDUAL, &plan_)), "");
  ASSERT_EQ(refusal(wavesmith_gemm_run(plan_, &arguments, nullptr)), "");
  EXPECT_THAT(values_of(arguments.c, f32), Each(233));
  const float half = 0.5F;
  arguments.alpha = &half;
  arguments.a = filled(bf16, {70, 64}, 1);
  EXPECT_THAT(refusal(wavesmith_gemm_run(plan_, &arguments, nullptr)),
              HasSubstr("1: axis \"m\" of \"c\" must be 70, and it is 16"));
  arguments.c = filled(f32, {70, 32}, 0);
  arguments.residual = filled(f32, {70, 32}, 0);
  ASSERT_EQ(refusal(wavesmith_gemm_run(plan_, &arguments, nullptr)), "");
  EXPECT_THAT(values_of(arguments.c, f32), Each(69));
  const wavesmith_norm_arguments other = {};
  EXPECT_THAT(refusal(wavesmith_norm_run(plan_, &other, nullptr)), HasSubstr("is run by wavesmith_gemm_run"));
}

TEST_P(CInterface, KeepsAlphaAndBetaInF64) {
  const wavesmith_gemm_arguments arguments = {
      .a = filled(f64, {2, 1}, 1), .b = filled(f64, {1, 3}, 1), .c = filled(f64, {2, 3}, 1), .beta = 1};
  ASSERT_EQ(refusal(wavesmith_gemm_plan(handle_, &arguments, 0, &plan_)), "");
  ASSERT_EQ(refusal(wavesmith_gemm_run_f64(plan_, &arguments, 1 + 0x1p-40, 1 + 0x1p-45, nullptr)), "");
  EXPECT_THAT(values_of(arguments.c, f64), Each(2 + 0x1p-40 + 0x1p-45));
}

TEST_P(CInterface, RunsAttention) {
  const wavesmith_tensor log_sums = filled(f32, {3}, 0);
  const wavesmith_attention_arguments arguments = {.q = filled(f16, {1, 1, 3, 64}, 0),
                                                   .k = filled(f16, {1, 1, 5, 64}, 1),
                                                   .v = filled(f16, {1, 1, 5, 64}, 4),
                                                   .o = filled(f16, {1, 1, 3, 64}, 0),
                                                   .log_sum_exp = log_sums.buffer};
  ASSERT_EQ(refusal(wavesmith_attention_plan(handle_, &arguments, WAVESMITH_CAUSAL_LAST_KEY, &plan_)), "");
  ASSERT_EQ(refusal(wavesmith_attention_run(plan_, &arguments, nullptr)), "");
  EXPECT_THAT(values_of(arguments.o, f16), Each(4));
  EXPECT_NEAR(values_of(log_sums, f32)[0], std::log(3), 1e-4);
}

TEST_P(CInterface, RunsPagedDecode) {
  const float v_scale = 0.5F;
  const wavesmith_paged_decode_arguments arguments = {.q = filled(bf16, {1, 2, 64}, 0),
                                                      .k = filled(bf16, {1, 1, 16, 64}, 1),
                                                      .v = filled(bf16, {1, 1, 16, 64}, 6),
                                                      .o = filled(bf16, {1, 2, 64}, 0),
                                                      .page_table = filled(i32, {1, 1}, 0),
                                                      .lengths = filled(i32, {1}, 8).buffer,
                                                      .v_scale = &v_scale};
  ASSERT_EQ(refusal(wavesmith_paged_decode_plan(handle_, &arguments, &plan_)), "");
  ASSERT_EQ(refusal(wavesmith_paged_decode_run(plan_, &arguments, nullptr)), "");
  EXPECT_THAT(values_of(arguments.o, bf16), Each(3));
  wavesmith_paged_decode_arguments own = arguments;
  std::int64_t bytes = 0;
  ASSERT_EQ(refusal(wavesmith_paged_decode_workspace_bytes(plan_, &own, &bytes)), "");
  own.workspace = filled(u8, {bytes - 1}, 255).buffer;
  EXPECT_THAT(refusal(wavesmith_paged_decode_run(plan_, &own, nullptr)), HasSubstr("needs a workspace of"));
  own.workspace = filled(u8, {bytes}, 255).buffer;
  own.v_scale = nullptr;
  ASSERT_EQ(refusal(wavesmith_paged_decode_run(plan_, &own, nullptr)), "");
  EXPECT_THAT(values_of(arguments.o, bf16), Each(6));
  if (!device().is_simulated()) return;
  wavesmith_paged_decode_arguments faulty = arguments;
  faulty.page_table = filled(i32, {1, 1}, 9);
  EXPECT_EQ(wavesmith_paged_decode_run(plan_, &faulty, nullptr), WAVESMITH_FAULT);
}

TEST_P(CInterface, RunsANorm) {
  const wavesmith_norm_arguments arguments = {.x = filled(bf16, {3, 40}, 1),
                                              .y = filled(bf16, {3, 40}, 0),
                                              .weight = filled(bf16, {40}, 3).buffer,
                                              .residual = filled(bf16, {3, 40}, 1),
                                              .sum = filled(bf16, {3, 40}, 0)};
  ASSERT_EQ(refusal(wavesmith_norm_plan(handle_, &arguments, WAVESMITH_RMS_NORM, &plan_)), "");
  ASSERT_EQ(refusal(wavesmith_norm_run(plan_, &arguments, nullptr)), "");
  EXPECT_THAT(values_of(arguments.y, bf16), Each(3));
  EXPECT_THAT(values_of(arguments.sum, bf16), Each(2));
}

TEST_P(CInterface, TurnsEveryMistakeIntoAStatus) {
  EXPECT_THAT(wavesmith_version(), testing::MatchesRegex("[0-9]+\\.[0-9]+\\.[0-9]+"));
  wavesmith_device* other = handle_;
  EXPECT_THAT(refusal(wavesmith_device_open("tpu", &other)), HasSubstr("1: \"tpu\" is not a device"));
  EXPECT_EQ(other, nullptr);
  EXPECT_THAT(refusal(wavesmith_device_open(nullptr, &other)), HasSubstr("`name` is null"));
  EXPECT_THAT(refusal(wavesmith_device_open("auto", nullptr)), HasSubstr("null"));
  wavesmith_buffer* buffer = nullptr;
  EXPECT_THAT(refusal(wavesmith_buffer_allocate(handle_, 99, 1, &buffer)),
              HasSubstr("99 is not a wavesmith_scalar"));
  EXPECT_THAT(refusal(wavesmith_buffer_allocate(handle_, WAVESMITH_F32, INT64_MAX, &buffer)),
              HasSubstr("out of memory"));
  EXPECT_THAT(refusal(wavesmith_buffer_read(filled(u8, {4}, 0).buffer, nullptr, 4)),
              HasSubstr("`to` is null"));
  wavesmith_gemm_arguments arguments = {};
  EXPECT_THAT(refusal(wavesmith_gemm_plan(handle_, &arguments, 0, &plan_)),
              HasSubstr("1: \"a\" must have 1 to 3 axes, [batch, m, k]; it has 0"));
  arguments.a.rank = 6;
  EXPECT_THAT(refusal(wavesmith_gemm_plan(handle_, &arguments, 0, &plan_)), HasSubstr("1 to 5 axes, not 6"));
  wavesmith_bundle* bundle = nullptr;
  EXPECT_THAT(refusal(wavesmith_bundle_run(bundle, nullptr, 0, nullptr, nullptr)),
              HasSubstr("`bundle` is null"));
  EXPECT_THAT(refusal(wavesmith_bundle_open(handle_, "nowhere", &bundle)),
              HasSubstr("the bundle \"nowhere\""));
  std::thread([] { EXPECT_STREQ(wavesmith_last_error(), ""); }).join();
  EXPECT_THAT(wavesmith_last_error(), HasSubstr("nowhere"));
}

WAVESMITH_TEST_ON(CInterface, "sim:gfx950", "cuda", "hip");

}  // namespace
}  // namespace wavesmith::test
