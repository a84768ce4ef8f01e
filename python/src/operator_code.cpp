// Python functions that are built into the library's kernels: epilogues and score rules.

#include <atomic>

#include <fmt/core.h>

#include "operator_call.hpp"
#include "recording.hpp"
#include "wavesmith/kernels/attention.hpp"
#include "wavesmith/kernels/epilogue.hpp"

namespace wavesmith::python {
namespace {

// A plan may be dropped under a lock that a thread with the GIL waits for. So the objects that it held wait
// here, until a thread comes by that has the GIL already.
struct Released {
  nb::object object;
  Released* next = nullptr;
};
std::atomic<Released*> released_objects = nullptr;

// What a callback gets: the C++ struct, with a builder whose blocks Python can enter.
template <typename Values>
struct Seen : Values {
  PythonBuilder builder{this->b, std::make_shared<OpenBlocks>()};
};

// Plans are made without the GIL, and on any thread.
template <typename Values, typename Convert, typename... Leading>
auto record(const SharedObject& function, Convert convert, const Values& values, const Leading&... leading) {
  const GilHeld held;
  const Seen<Values> seen{values};
  auto result =
      call_python(*function, [&](nb::handle given) { return convert(seen.b, given); }, leading..., seen);
  seen.builder.blocks->require_none();
  return result;
}

Value recorded_value(const Builder& /*b*/, nb::handle result) { return returned_value(result); }

Value recorded_score(const Builder& b, nb::handle result) {
  return b.constant(f32, operand_for("a rule's score", result));
}

KeyRange recorded_range(const Builder& b, nb::handle result) {
  if (!nb::isinstance<nb::tuple>(result) || nb::len(result) != 2)
    throw Error(python_line(),
                "a rule's `keys` must give (begin, end), where None is the sequence's own bound.");
  const auto bound = [&](nb::handle given) -> std::optional<Value> {
    if (given.is_none()) return std::nullopt;
    return b.constant(i32, operand_for("a bound of the keys", given));
  };
  return {bound(result[0]), bound(result[1])};
}

SharedObject shared_function(const Declaration& declaration, nb::handle given) {
  if (PyCallable_Check(given.ptr()) != 0) return share(given);
  throw nb::type_error(
      fmt::format("\"{}\" must be a function, not {}.", declaration.name, type_name_of(given)).c_str());
}

// A function alone changes scores.
ScoreRule to_score_rule(const Declaration& declaration, nb::handle given) {
  const bool is_rule = nb::isinstance(given, nb::module_::import_("wavesmith._code").attr("ScoreRule"));
  const nb::object change = is_rule ? given.attr("change") : nb::borrow(given);
  const nb::object keys = is_rule ? given.attr("keys") : nb::object(nb::none());
  ScoreRule rule;
  if (!is_rule || !change.is_none()) {
    rule.change = [function = shared_function(declaration, change)](const Value& score,
                                                                    const ScorePlace& place) {
      return record(function, recorded_score, place, score);
    };
  }
  if (is_rule && !given.attr("derivative").is_none()) {
    rule.derivative = [function = shared_function(declaration, given.attr("derivative"))](
                          const Value& score, const ScorePlace& place) {
      return record(function, recorded_score, place, score);
    };
  }
  if (!keys.is_none()) {
    rule.keys = [function = shared_function(declaration, keys)](const QueryPlace& place) {
      return record(function, recorded_range, place);
    };
  }
  return rule;
}

template <typename Place>
nb::class_<Seen<Place>> bind_place(nb::module_& m, const char* name, const char* description) {
  using Self = const Seen<Place>&;
  return nb::class_<Seen<Place>>(m, name, description)
      .def_prop_ro("b", [](Self place) { return place.builder; })
      .def_prop_ro(
          "rule_data", [](Self place) { return place.rule_data; }, "A pointer to the call's f32s.")
      .def_prop_ro("batch", [](Self place) { return place.batch; })
      .def_prop_ro("query", [](Self place) { return place.query; })
      .def_prop_ro(
          "position", [](Self place) { return place.position; }, "The key that the query is aligned with.");
}

}  // namespace

SharedObject share(nb::handle object) {
  for (Released* next = released_objects.exchange(nullptr); next != nullptr;)
    delete std::exchange(next, next->next);
  const std::shared_ptr<Released> holder(new Released{nb::borrow(object)}, [](Released* one) {
    one->next = released_objects.load();
    while (!released_objects.compare_exchange_weak(one->next, one)) continue;
  });
  return {holder, &holder->object};
}

Code to_code(const Declaration& declaration, nb::handle given) {
  if (declaration.name == "rules") {
    std::vector<ScoreRule> rules;
    const bool is_list = nb::isinstance<nb::list>(given) || nb::isinstance<nb::tuple>(given);
    for (const nb::handle rule : is_list ? nb::tuple(given) : nb::make_tuple(given))
      rules.push_back(to_score_rule(declaration, rule));
    return {std::move(rules)};
  }
  const bool is_wrapped = nb::isinstance(given, nb::module_::import_("wavesmith._code").attr("Epilogue"));
  const SharedObject function =
      shared_function(declaration, is_wrapped ? given.attr("function") : nb::borrow(given));
  return {decltype(Epilogue::function)(
      [function](const EpilogueValues& values) { return record(function, recorded_value, values); })};
}

void bind_operator_code(nb::module_& m) {
  using Values = const Seen<EpilogueValues>&;
  nb::class_<Seen<EpilogueValues>>(m, "EpilogueValues",
                                   "Some elements of a GEMM's result, as vectors of one length.")
      .def_prop_ro("b", [](Values values) { return values.builder; })
      .def_prop_ro(
          "x", [](Values values) { return values.x; }, "alpha · a·b + bias + beta · c, in f32 or f64.")
      .def_prop_ro(
          "up", [](Values values) { return values.up; }, "If it is gated, the same for b's second half.")
      .def_prop_ro("inputs", [](Values values) { return values.inputs; })
      .def_prop_ro("row", [](Values values) { return values.row; })
      .def_prop_ro("column", [](Values values) { return values.column; });
  bind_place<QueryPlace>(m, "QueryPlace", "What a score rule knows of a query. The numbers are i32.");
  using Score = const Seen<ScorePlace>&;
  bind_place<ScorePlace>(m, "ScorePlace", "What a score rule knows of a score. The numbers are i32.")
      .def_prop_ro("head", [](Score place) { return place.head; })
      .def_prop_ro("key", [](Score place) { return place.key; })
      .def_prop_ro(
          "exists", [](Score place) { return place.exists; },
          "False in a tile's overhang. Guard loads with it.");
}

}  // namespace wavesmith::python
