// The small library runs the bundle of every operator. It has no simulator, so its device is the stand-in for
// HIP. This program links the full library, for the references, and calls the small one through dlsym.
#include <bit>

#include <dlfcn.h>

#include "c/c_values.hpp"
#include "common/scratch_folder.hpp"

namespace wavesmith::test {
namespace {

using testing::HasSubstr;

[[maybe_unused]] const int status = setenv("HIP_STAND_IN_GPUS", "gfx942 gfx942", 1);

void* small_symbol(const char* name) {
  static void* const library = dlopen(WAVESMITH_SMALL_LIBRARY, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return dlsym(library, name);
}
#define SMALL(function) reinterpret_cast<decltype(&(function))>(small_symbol(#function))

class SmallLibrary : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    ASSERT_EQ(message_of(SMALL(wavesmith_device_open)("hip:0", &here_)), "");
    ASSERT_EQ(message_of(SMALL(wavesmith_device_open)("hip:1", &elsewhere_)), "");
  }
  void TearDown() override {
    SMALL(wavesmith_bundle_free)(bundle_);
    for (wavesmith_buffer* buffer : buffers_) SMALL(wavesmith_buffer_free)(buffer);
    for (wavesmith_device* device : {here_, elsewhere_}) SMALL(wavesmith_device_free)(device);
  }

  static std::string message_of(wavesmith_status result) {
    return result == WAVESMITH_OK ? "" : SMALL(wavesmith_last_error)();
  }

  const wavesmith_buffer* wrap(const wavesmith_device* device, const Buffer& memory) {
    wavesmith_buffer*& buffer = buffers_.emplace_back();
    EXPECT_EQ(
        message_of(SMALL(wavesmith_buffer_wrap)(device, std::bit_cast<void*>(memory.address()),
                                                static_cast<int>(memory.element()), memory.size(), &buffer)),
        "");
    return buffer;
  }

  // As an engine would: it asks the bundle for its parameters, and finds each by name. The numbers are those
  // of the `good` call, since a default may be computed from the shapes.
  std::string run(const Call& call, const Call& good, bool has_far_output = false) {
    std::vector<wavesmith_argument> list;
    while (const char* name = SMALL(wavesmith_bundle_parameter)(bundle_, list.size())) {
      const int index = call.signature().index_of(name);
      const Declaration& declaration = call.signature().declarations[index];
      const wavesmith_device* device = has_far_output && declaration.is_output() ? elsewhere_ : here_;
      const Tensor* tensor = call.given_tensor(index);
      const wavesmith_buffer* buffer = tensor != nullptr ? wrap(device, tensor->buffer) : nullptr;
      if (declaration.kind == Declaration::Kind::integer) {
        list.push_back({.kind = WAVESMITH_INTEGER, .integer = static_cast<std::int64_t>(good.number(name))});
      } else if (declaration.kind == Declaration::Kind::real) {
        list.push_back({.kind = WAVESMITH_REAL, .real = good.number(name)});
      } else if (tensor == nullptr || declaration.strides == Declaration::Strides::dense) {
        list.push_back({.kind = WAVESMITH_BUFFER, .buffer = buffer});
      } else {
        list.push_back({.kind = WAVESMITH_TENSOR, .tensor = c_tensor(*tensor, buffer)});
      }
    }
    return message_of(SMALL(wavesmith_bundle_run)(bundle_, list.data(), list.size(), nullptr, nullptr));
  }

  wavesmith_device* here_ = nullptr;
  wavesmith_device* elsewhere_ = nullptr;
  wavesmith_bundle* bundle_ = nullptr;
  std::vector<wavesmith_buffer*> buffers_;
};

TEST(SmallLibraryAlone, HasNeitherPlansNorSimulators) {
  EXPECT_EQ(small_symbol("wavesmith_operator_plan"), nullptr);
  wavesmith_device* device = nullptr;
  EXPECT_EQ(SMALL(wavesmith_device_open)("sim:gfx942", &device), WAVESMITH_INVALID);
}

TEST_P(SmallLibrary, RunsTheBundleAndRefusesAsAPlanDoes) {
  const Operator& op = operator_named(GetParam());
  const Device device = Device::open("hip:0");
  const Call call =
      with_sample_data(device, sample_call(op, device.target(), samples_for(op, device.target()).front()));
  const Plan plan(device, call);

  // Pinning the plan's configuration keeps a GEMM's bundle to the kernels that are compiled already.
  const ScratchFolder folder;
  const std::vector<wavesmith_named_argument> like = without_memory(call);
  ASSERT_EQ(wavesmith_operator_save_bundle("gfx942", op.name.c_str(), like.data(), like.size(),
                                           plan.configuration().to_string().c_str(), folder.path().c_str()),
            WAVESMITH_OK)
      << wavesmith_last_error();
  ASSERT_EQ(message_of(SMALL(wavesmith_bundle_open)(here_, folder.path().c_str(), &bundle_)), "");

  const Verification result = verify(device, call, [&] { EXPECT_EQ(run(call, call), ""); });
  EXPECT_EQ(result.wrong, 0) << result.first_wrong->to_string();

  for (const FaultyCall& faulty : faulty_calls(call, device, Device::open("hip:1"))) {
    const std::string message = run(faulty.call, call, faulty.words == "on another device");
    EXPECT_THAT(message, HasSubstr(faulty.words));
    // A bundle is made for one dtype, and names that one where a signature may name several.
    if (faulty.words.ends_with("must hold ")) continue;
    EXPECT_EQ(message, error_of([&] { plan.run(faulty.call); }));
  }
}

INSTANTIATE_TEST_SUITE_P(, SmallLibrary, testing::ValuesIn(operator_names()),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace wavesmith::test
