// Plans by name, through the C interface of the full library.
#include <cmath>
#include <deque>

#include "../../c/handles.hpp"
#include "c/c_values.hpp"

namespace wavesmith::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using NamedArguments = std::vector<wavesmith_named_argument>;

const std::vector<std::string> operators_at_start = operator_names();

// The handles are made here, around C++'s own device and buffers, so that `verify` sees what C has written.
class ByName : public OnDevice {
 protected:
  void TearDown() override { wavesmith_plan_free(plan_); }

  [[nodiscard]] Call sample(const std::string& name, const std::string& settings) const {
    return with_sample_data(device(), sample_call(operator_named(name), target(), Settings::parse(settings)));
  }
  [[nodiscard]] Call first_sample(const std::string& name) const {
    return sample(name, samples_for(operator_named(name), target()).front().to_string());
  }

  const wavesmith_buffer* handle_of(const Buffer& buffer) {
    return &buffers_.emplace_back(wavesmith_buffer{buffer});
  }
  NamedArguments arguments_of(const Call& call) {
    return named_arguments(call, [&](const Buffer& buffer) { return handle_of(buffer); });
  }
  NamedArguments tensors_of(const Call& call) {
    NamedArguments list = arguments_of(call);
    std::erase_if(list, [](const auto& argument) { return argument.kind != WAVESMITH_TENSOR; });
    return list;
  }

  // These give the message of a refusal, else "".
  static std::string message_of(wavesmith_status status) {
    if (status == WAVESMITH_OK) return "";
    EXPECT_EQ(status, WAVESMITH_INVALID);
    return wavesmith_last_error();
  }
  std::string make(const char* name, const NamedArguments& like, const char* configuration = nullptr) {
    wavesmith_plan_free(plan_);
    const wavesmith_device handle{device()};
    return message_of(
        wavesmith_operator_plan(&handle, name, like.data(), like.size(), configuration, &plan_));
  }
  std::string run(const NamedArguments& list, const wavesmith_buffer* workspace = nullptr,
                  void* stream = nullptr) {
    return message_of(wavesmith_plan_run(plan_, list.data(), list.size(), workspace, stream));
  }

  void expect_right(const Call& call, const std::function<std::string()>& work) const {
    const Verification result = verify(device(), call, [&] { EXPECT_EQ(work(), ""); });
    EXPECT_EQ(result.wrong, 0) << result.first_wrong->to_string();
  }

  wavesmith_plan* plan_ = nullptr;
  std::deque<wavesmith_buffer> buffers_;
};
WAVESMITH_TEST_ON(ByName, "sim:gfx950", "cuda", "hip");

TEST_P(ByName, ListsTheOperatorsAndTheirArguments) {
  std::vector<std::string> names;
  while (const char* name = wavesmith_operator_name(names.size())) names.emplace_back(name);
  EXPECT_EQ(names, operator_names());
  EXPECT_THAT(names, testing::IsSupersetOf({"gemm", "paged_attention", "rms_norm", "rope"}));
  EXPECT_STREQ(wavesmith_operator_argument("rope", 1), "positions");
  EXPECT_EQ(wavesmith_operator_argument("rope", SIZE_MAX), nullptr);
  EXPECT_EQ(wavesmith_operator_argument("ripe", 0), nullptr);
  EXPECT_EQ(wavesmith_operator_argument(nullptr, 0), nullptr);
}

// The last sample is the one with the most attributes, as a rule. The run is given none of them.
TEST_P(ByName, EveryOperatorMatchesItsReference) {
  for (const std::string& name : operators_at_start) {
    const std::vector<Settings> samples = samples_for(operator_named(name), target());
    for (const Settings& settings : {samples.front(), samples.back()}) {
      SCOPED_TRACE(name + " " + settings.to_string());
      const Call call = sample(name, settings.to_string());
      ASSERT_EQ(make(name.c_str(), without_memory(call)), "");
      expect_right(call, [&] { return run(tensors_of(call)); });
    }
  }
}

TEST_P(ByName, RefusesInTheWordsOfCpp) {
  const Device elsewhere = Device::open("sim:gfx942");
  for (const std::string& name : operators_at_start) {
    SCOPED_TRACE(name);
    const Call good = first_sample(name);
    const Plan plan(device(), good);
    ASSERT_EQ(make(name.c_str(), arguments_of(good)), "");
    for (const FaultyCall& faulty : faulty_calls(good, device(), elsewhere)) {
      const std::string message = run(tensors_of(faulty.call));
      EXPECT_THAT(message, HasSubstr(faulty.words));
      EXPECT_EQ(message, error_of([&] { plan.run(faulty.call); }));
    }
  }
}

TEST_P(ByName, ARunOverridesANumberForItselfAlone) {
  const Call planned = sample("gemm", "m=5 n=24 k=32 alpha=3 epilogue=silu");
  ASSERT_EQ(make("gemm", arguments_of(planned)), "");
  const Call other = sample("gemm", "m=9 n=24 k=32 alpha=-2 epilogue=silu");
  expect_right(other, [&] { return run(arguments_of(other)); });
  expect_right(planned, [&] { return run(tensors_of(planned)); });
  EXPECT_THAT(run(arguments_of(Call(planned).set("epilogue", std::string("gelu")))),
              HasSubstr("made for epilogue=silu, and the call has epilogue=gelu"));
}

TEST_P(ByName, PinsAConfigurationAndRunsWithTheCallersWorkspaceAndStream) {
  const Call call = first_sample("paged_attention");
  const NamedArguments list = arguments_of(call);
  EXPECT_THAT(make("paged_attention", list, "splots=3"), HasSubstr("splots"));
  EXPECT_EQ(plan_, nullptr);
  ASSERT_EQ(make("paged_attention", list, "splits=3"), "");
  const std::string chosen = wavesmith_plan_configuration(plan_);
  EXPECT_THAT(chosen, HasSubstr("splits=3"));
  ASSERT_EQ(make("paged_attention", list, chosen.c_str()), "");
  EXPECT_EQ(wavesmith_plan_configuration(plan_), chosen);

  std::int64_t bytes = 0;
  ASSERT_EQ(message_of(wavesmith_plan_workspace_bytes(plan_, list.data(), list.size(), &bytes)), "");
  EXPECT_THAT(run(list, handle_of(device().allocate(u8, bytes - 1))), HasSubstr("needs a workspace of"));
  const wavesmith_buffer* workspace = handle_of(device().allocate(u8, bytes));
  // A launch on any other stream would not be in the graph.
  const Stream stream = device().create_stream();
  const Graph graph = stream.capture([&] { EXPECT_EQ(run(list, workspace, stream.native_handle()), ""); });
  expect_right(call, [&] {
    stream.launch(graph);
    return "";
  });
}

TEST_P(ByName, DescribesAnOutput) {
  const Call call = sample_call(operator_named("gemm"), target(),
                                Settings::parse("batch=2 m=5 n=24 k=32 dtype=f16 epilogue=swiglu"));
  NamedArguments list = without_memory(call);
  std::erase_if(list, [](const auto& argument) { return argument.name == std::string("c"); });
  wavesmith_named_argument found{};
  const auto describe = [&](const char* output) {
    return message_of(wavesmith_operator_output("gemm", list.data(), list.size(), output, &found));
  };
  ASSERT_EQ(describe("c"), "");
  EXPECT_STREQ(found.name, "c");
  EXPECT_EQ(found.element, WAVESMITH_F16);
  EXPECT_EQ(found.tensor.rank, 3);
  EXPECT_THAT(found.tensor.extents, ElementsAre(2, 5, 12, 0, 0));
  EXPECT_THAT(found.tensor.strides, ElementsAre(60, 12, 1, 0, 0));
  EXPECT_EQ(describe("a"), "\"a\" is not an output of \"gemm\".");
  EXPECT_THAT(describe(nullptr), HasSubstr("`output` is null"));
  list[1].tensor.extents[1] = 33;
  EXPECT_THAT(describe("c"), HasSubstr("axis \"k\" of \"b\" must be 32, and it is 33"));
}

TEST_P(ByName, RunsAnOperatorOfYourOwn) {
  Operator op{.name = "add_constant", .description = "Adds a number to each element."};
  op.signature.input("x", {"n"}, "i32", "The input.").dense();
  op.signature.output("y", {"n"}, "i32", "The result.").dense();
  op.signature.integer("addend", 0, "The number.").at_run_time();
  op.implementations = {
      {.name = "plain", .build = [](const Target& chip, const Specialization&, const Settings&) {
         const Builder b("add_constant", chip, {.threads = 1});
         const Value x = b.param("x", pointer_to(i32)), y = b.param("y", pointer_to(i32));
         b.store(y + b.block_id(), b.load(x + b.block_id()) + b.param("addend", i32));
         return std::vector<BundleVariant>{{"usual", {{b.finish(), {"n"}}}}};
       }}};
  register_operator(op);
  const Buffer x = device().upload(std::vector{1, 2, 3}), y = device().allocate(i32, 3);
  const NamedArguments list = {{.name = "y", .kind = WAVESMITH_BUFFER, .buffer = handle_of(y)},
                               {.name = "addend", .kind = WAVESMITH_INTEGER, .integer = 10},
                               {.name = "x", .kind = WAVESMITH_BUFFER, .buffer = handle_of(x)}};
  ASSERT_EQ(make("add_constant", list), "");
  ASSERT_EQ(run(list), "");
  EXPECT_THAT(y.values(), ElementsAre(11, 12, 13));
  EXPECT_THAT(run({list[0],
                   {.name = "x",
                    .kind = WAVESMITH_TENSOR,
                    .tensor = {nullptr, 1, {3}, {1}},
                    .element = WAVESMITH_I32}}),
              HasSubstr("\"x\""));
}

TEST_P(ByName, TurnsNullAndGarbageIntoAStatus) {
  const Call call = sample("rms_norm", "rows=2 columns=16");
  const NamedArguments good = tensors_of(call);
  EXPECT_THAT(make(nullptr, good), HasSubstr("`name` is null"));
  EXPECT_THAT(make("rms", good), HasSubstr("\"rms\" is not an operator"));
  EXPECT_THAT(make("rms_norm", {}), HasSubstr("\"x\" is missing"));
  EXPECT_NE(make("rms_norm", good, "= =="), "");
  EXPECT_THAT(run(good), HasSubstr("`plan` is null"));
  EXPECT_STREQ(wavesmith_plan_configuration(nullptr), "");
  EXPECT_THAT(message_of(wavesmith_operator_plan(nullptr, "rope", nullptr, 0, nullptr, &plan_)),
              HasSubstr("`device` is null"));
  const auto save = [&](const char* chip, const char* folder) {
    return message_of(
        wavesmith_operator_save_bundle(chip, "rms_norm", good.data(), good.size(), nullptr, folder));
  };
  EXPECT_THAT(save("tpu", "unused"), HasSubstr("\"tpu\""));
  EXPECT_THAT(save("gfx942", nullptr), HasSubstr("`folder` is null"));

  ASSERT_EQ(make("rms_norm", good), "");
  EXPECT_THAT(message_of(wavesmith_plan_run(plan_, nullptr, 2, nullptr, nullptr)),
              HasSubstr("`arguments` is null"));
  EXPECT_THAT(message_of(wavesmith_plan_run(plan_, good.data(), SIZE_MAX, nullptr, nullptr)),
              HasSubstr("and `count` is"));
  EXPECT_THAT(message_of(wavesmith_plan_workspace_bytes(plan_, good.data(), good.size(), nullptr)),
              HasSubstr("`bytes` is null"));
  const wavesmith_norm_arguments typed = {};
  EXPECT_EQ(message_of(wavesmith_norm_run(plan_, &typed, nullptr)),
            "this plan is run by wavesmith_plan_run.");
  EXPECT_THAT(run({good[0]}), HasSubstr("\"y\" is missing"));
  EXPECT_EQ(run({good[0], good[0]}), "\"x\" is given twice.");

  using Named = wavesmith_named_argument;
  const std::vector<std::pair<const char*, void (*)(Named&)>> mistakes = {
      {"the name of `arguments[0]` is null", [](Named& x) { x.name = nullptr; }},
      {"The arguments are x, y", [](Named& x) { x.name = "ex"; }},
      {"the kind of \"x\" is 0", [](Named& x) { x.kind = 0; }},
      {"\"x\" must be a tensor", [](Named& x) { x.kind = WAVESMITH_REAL; }},
      {"`choice` is null", [](Named& x) { x.kind = WAVESMITH_CHOICE; }},
      {"\"x\" is missing", [](Named& x) { x.kind = WAVESMITH_BUFFER; }},
      {"\"x\" is missing", [](Named& x) { x.tensor = {}; }},
      {"\"x\" cannot be read: a tensor has 1 to 5 axes, not -3", [](Named& x) { x.tensor.rank = -3; }},
      {"\"x\" has a negative extent", [](Named& x) { x.tensor.extents[0] = INT64_MIN; }},
      {"\"x\"", [](Named& x) { x.tensor.extents[1] = INT64_MAX; }},
      {"\"x\"", [](Named& x) { x.tensor.strides[0] = INT64_MIN; }},
      {"\"x\"", [](Named& x) { x.tensor.offset = INT64_MAX; }},
      {"\"x\"", [](Named& x) { x.tensor.buffer = nullptr; }},
      {"\"x\" has no buffer",
       [](Named& x) { x = {.name = "x", .kind = x.kind, .tensor = {nullptr, 1, {4}, {1}}}; }},
      {"99 is not a wavesmith_scalar",
       [](Named& x) { x = {.name = "x", .kind = x.kind, .tensor = {nullptr, 1, {4}, {1}}, .element = 99}; }},
      {"\"epsilon\" must lie",
       [](Named& x) { x = {.name = "epsilon", .kind = WAVESMITH_REAL, .real = NAN}; }},
      {"\"epsilon\" must be a real number, not a tensor", [](Named& x) { x.name = "epsilon"; }}};
  for (const auto& [words, spoil] : mistakes) {
    NamedArguments list = good;
    spoil(list[0]);
    EXPECT_THAT(run(list), HasSubstr(words));
  }
  expect_right(call, [&] { return run(good); });
}

}  // namespace
}  // namespace wavesmith::test
