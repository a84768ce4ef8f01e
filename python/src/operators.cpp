// What wavesmith.ops calls: each registered operator, with its arguments by name.

#include <algorithm>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include "operator_call.hpp"
#include "pytorch.hpp"
#include "wavesmith/operator/estimate.hpp"
#include "wavesmith/operator/samples.hpp"
#include "wavesmith/operator/tuner.hpp"
#include "wavesmith/operator/verify.hpp"
#include "wavesmith/runtime/argument_errors.hpp"

namespace wavesmith::python {
namespace {

/// Tensors that have no memory: each one's name, with its type and extents.
using Shapes = std::map<std::string, std::pair<Scalar, Sizes>>;

nb::object to_tuple(const SizeExpression& expression) {
  nb::list operands;
  for (const SizeExpression& operand : expression.operands) operands.append(to_tuple(operand));
  return nb::make_tuple(expression.operation, expression.value, expression.tensor, operands);
}

class BoundOperator {
 public:
  BoundOperator(std::string_view name, const std::vector<std::string>& positional)
      : op_(operator_named(name)), is_gemm_(name == "gemm") {
    using enum Keyword::Role;
    // An operator's own names come first, and hide the others.
    for (int index = 0; const Declaration& declaration : op_.signature.declarations)
      keywords_.try_emplace(declaration.name, Keyword{argument, index++});
    for (int index = 0; const Declaration& declaration : op_.signature.declarations) {
      if (declaration.is_output() && declaration.presence != Declaration::Presence::required)
        keywords_.try_emplace("return_" + declaration.name, Keyword{returned, index});
      ++index;
    }
    keywords_.insert({{"out", {argument, first_of(op_.signature, Declaration::Kind::output)}},
                      {"device", {device}},
                      {"dtype", {dtype}},
                      {"out_dtype", {out_dtype}},
                      {"configuration", {configuration}}});
    for (const std::string& keyword : positional) positional_.emplace_back(keyword, keywords_.at(keyword));
  }

  [[nodiscard]] const Operator& op() const { return op_; }

  // With `may_decline`, PyTorch's tensors that are not plain give NotImplemented.
  [[nodiscard]] nb::object call(const nb::tuple& args, const nb::dict& keywords, bool may_decline) const {
    Request request = request_of(args, keywords);
    std::vector<nb::handle> tensors;
    for (std::size_t index = 0; index < request.given.size(); ++index) {
      if (request.given[index].is_valid() && op_.signature.declarations[index].is_tensor())
        tensors.push_back(request.given[index]);
    }
    if (!tensors.empty() && is_pytorch_tensor(tensors.front())) {
      request.is_plain_pytorch = are_plain_pytorch(tensors);
      if (!request.is_plain_pytorch && may_decline) return nb::borrow(Py_NotImplemented);
    }
    return run(request);
  }

  // A GEMM whose batch axes cannot be merged has several launches, and the action gets each.
  void act(const nb::tuple& args, const nb::dict& keywords,
           const std::function<void(const Device&, const Call&, const Settings& pinned)>& action) const {
    Request request = request_of(args, keywords);
    bool has_acted = false;
    request.action = [&](const Device& device, const Call& call) {
      device.synchronize();  // Other streams may still be writing the arrays.
      action(device, call, request.configuration);
      has_acted = true;
    };
    run(request);
    if (!has_acted) throw Error("these arrays are empty, so there is nothing to run.");
  }

  [[nodiscard]] Call declared(const Shapes& shapes, const nb::dict& keywords) const {
    const Request request = request_of(nb::tuple(), keywords);
    const std::optional<Precision> precision = precision_for(request, shapes);
    Call call = call_with_attributes(request);
    for (const auto& [name, shape] : shapes) {
      const Declaration& tensor = op_.signature.declarations[op_.signature.index_of(name)];
      Scalar element = shape.first;
      if (precision && is_operand(op_.signature, tensor) && !(is_gemm_ && tensor.is_output()))
        element = tensor.is_output() ? precision->written : precision->operands;
      if (precision && is_gemm_ && name == "bias") element = common_result_type(element, element);
      call.declare(name, element, shape.second.empty() && takes_scalar(tensor) ? Sizes{1} : shape.second);
    }
    return call;
  }

  // As the caller gets an output that the call makes.
  [[nodiscard]] Scalar result_type(const std::string& output, const Shapes& shapes,
                                   const nb::dict& keywords) const {
    const Request request = request_of(nb::tuple(), keywords);
    const int index = op_.signature.index_of(output);
    if (request.out_dtype && index == first_of(op_.signature, Declaration::Kind::output))
      return *request.out_dtype;
    const std::optional<Precision> precision = precision_for(request, shapes);
    if (precision && (is_gemm_ || is_operand(op_.signature, op_.signature.declarations[index])))
      return precision->result;
    return declared(shapes, keywords).dtype(index);
  }

  // Settings name the axes, the types and the optional tensors. Code cannot be a setting.
  [[nodiscard]] Call sample(const Target& target, const nb::dict& keywords) const {
    nb::dict settings;
    std::vector<std::pair<int, Code>> code;
    for (const auto& [name, value] : keywords) {
      const std::optional<int> index = op_.signature.find(nb::cast<std::string_view>(name));
      if (index && op_.signature.declarations[*index].kind == Declaration::Kind::code) {
        code.emplace_back(*index, to_code(op_.signature.declarations[*index], value));
      } else {
        settings[name] = value;
      }
    }
    Call call = sample_call(op_, target, to_settings(settings));
    for (auto& [index, function] : code) call.set(index, std::move(function));
    return call;
  }

 private:
  struct Keyword {
    enum class Role { argument, returned, device, dtype, out_dtype, configuration };
    Role role = Role::argument;
    int index = 0;
  };

  nb::object run(const Request& request) const {
    OperatorCall call(request);
    return is_gemm_ ? run_gemm(call) : call.run();
  }

  [[nodiscard]] std::optional<Precision> precision_for(const Request& request, const Shapes& shapes) const {
    std::vector<std::optional<Scalar>> elements(request.given.size());
    for (const auto& [name, shape] : shapes) {
      const int index = op_.signature.index_of(name);
      if (!op_.signature.declarations[index].is_output()) elements[index] = shape.first;
    }
    return is_gemm_ ? gemm_precision(request, elements) : precision_of(request, elements);
  }

  [[noreturn]] void refuse_keyword(std::string_view name) const {
    std::vector<std::string_view> known;
    for (const auto& [keyword, meaning] : keywords_) known.push_back(keyword);
    throw nb::type_error(fmt::format("\"{}\" has no argument \"{}\".\n  Its arguments are {}.", op_.name,
                                     name, fmt::join(known, ", "))
                             .c_str());
  }

  void take(Request& request, std::string_view name, const Keyword& keyword, nb::handle value) const {
    using enum Keyword::Role;
    if (value.is_none()) return;
    switch (keyword.role) {
      case argument:
        if (std::exchange(request.given[keyword.index], value).is_valid())
          throw nb::type_error(fmt::format("\"{}\" is given \"{}\" twice.", op_.name, name).c_str());
        break;
      case returned: request.is_returned[keyword.index] = static_cast<bool>(nb::bool_(value)); break;
      case device: request.device = value; break;
      case dtype: request.dtype = to_element(value); break;
      case out_dtype: request.out_dtype = to_element(value); break;
      case configuration: request.configuration = to_settings(value);
    }
  }

  [[nodiscard]] Request request_of(const nb::tuple& args, const nb::dict& keywords) const {
    if (args.size() > positional_.size()) {
      throw nb::type_error(fmt::format("\"{}\" takes up to {} arguments by position, not {}.", op_.name,
                                       positional_.size(), args.size())
                               .c_str());
    }
    Request request(op_);
    for (std::size_t place = 0; place < args.size(); ++place)
      take(request, positional_[place].first, positional_[place].second, args[place]);
    for (const auto& [key, value] : keywords) {
      const auto name = nb::cast<std::string_view>(key);
      const auto found = keywords_.find(name);
      if (found == keywords_.end()) refuse_keyword(name);
      take(request, name, found->second, value);
    }
    return request;
  }

  const Operator& op_;
  bool is_gemm_;
  std::map<std::string, Keyword, std::less<>> keywords_;
  std::vector<std::pair<std::string, Keyword>> positional_;
};

void add_up(Verification& total, const Verification& part) {
  total.elements += part.elements;
  total.compared += part.compared;
  total.wrong += part.wrong;
  total.largest_error = std::max(total.largest_error, part.largest_error);
  if (!total.first_wrong) total.first_wrong = part.first_wrong;
}

Verification verify_run(const Device& device, const Call& call, const Settings& pinned) {
  return verify(device, call, [&] { PlanCache::shared().run(device, call, {.pinned = pinned}); });
}

Verification verify_arrays(const BoundOperator& bound, const nb::tuple& args, const nb::dict& keywords) {
  Verification total;
  bound.act(args, keywords, [&](const Device& device, const Call& call, const Settings& pinned) {
    const Trials copies(device, call, {.rotated_bytes = 0});
    add_up(total, verify_run(device, copies.sets().front(), pinned));
  });
  return total;
}

Verification verify_samples(const BoundOperator& bound, const Device& device) {
  const std::vector<Settings> samples = samples_for(bound.op(), device.target());
  if (samples.empty())
    throw Error(fmt::format("\"{}\" has no samples for {}.", bound.op().name, device.name()));
  Verification total;
  for (const Settings& sample : samples)
    add_up(total, verify_run(device,
                             with_sample_data(device, sample_call(bound.op(), device.target(), sample)), {}));
  return total;
}

double time_arrays(const BoundOperator& bound, const nb::tuple& args, const nb::dict& keywords) {
  double seconds = 0;
  bound.act(args, keywords, [&](const Device& device, const Call& call, const Settings& pinned) {
    const TimingMethod method = TimingMethod::on(device);
    const Trials trials(device, call, method);
    const Plan plan = PlanCache::shared().plan_for(device, call, pinned);
    seconds += trials.time({trials.contender(plan)}, method).front();
  });
  return seconds;
}

TuneResult tune_arrays(const BoundOperator& bound, const nb::tuple& args, const nb::dict& keywords,
                       int candidates, const std::optional<TuningFile>& file) {
  std::optional<TuneResult> result;
  bound.act(args, keywords, [&](const Device& device, const Call& call, const Settings& pinned) {
    if (!pinned.empty())
      throw Error("the tuner chooses the whole configuration, so it takes no `configuration`.");
    if (!result) result = tune(device, call, {.candidates = candidates, .file = file});
  });
  return *std::move(result);
}

void bind_results(nb::module_& m) {
  nb::class_<Verification>(m, "Verification", "How a device's results compare with an operator's reference.")
      .def_ro("elements", &Verification::elements)
      .def_ro("compared", &Verification::compared)
      .def_ro("wrong", &Verification::wrong)
      .def_ro("largest_error", &Verification::largest_error)
      .def_prop_ro("first_wrong",
                   [](const Verification& result) {
                     return result.first_wrong ? std::optional(result.first_wrong->to_string())
                                               : std::nullopt;
                   })
      .def("__repr__", [](const Verification& result) {
        return fmt::format("<Verification: {} of {} elements wrong{}>", result.wrong, result.compared,
                           result.first_wrong ? "; " + result.first_wrong->to_string() : "");
      });
  nb::class_<TuneResult>(m, "TuneResult")
      .def_prop_ro(
          "winner", [](const TuneResult& result) { return to_dict(result.winner); },
          nb::sig("def winner(self) -> dict[str, typing.Any]"))
      .def_ro("is_stored", &TuneResult::is_stored)
      .def_prop_ro("timings", [](const TuneResult& result) {
        std::vector<VariantTiming> timings;
        for (const Candidate& one : result.search)
          timings.push_back({one.configuration.to_string(), one.seconds});
        return timings;
      });
  nb::class_<PlanCache::Counts>(m, "PlanCounts")
      .def_ro("plans_made", &PlanCache::Counts::plans_made)
      .def_ro("waits", &PlanCache::Counts::waits, "Calls that found no plan ready.");
}

void bind_plan_cache(nb::module_& m) {
  m.def(
      "plan_counts", [] { return PlanCache::shared().counts(); }, WithoutGil(),
      "How often this process's operators have compiled.");
  m.def(
      "compile_ahead",
      [](const nb::callable& work, std::int64_t largest_size, const std::optional<nb::callable>& progress) {
        const GilReleased released;
        return PlanCache::shared().compile_ahead(
            [&] {
              const GilHeld held;
              work();
            },
            largest_size,
            [&](int done, int total) {
              const GilHeld held;
              if (progress) (*progress)(done, total);
            });
      },
      "work"_a, "largest_size"_a, "progress"_a = nb::none(),
      nb::sig("def compile_ahead(work: collections.abc.Callable[[], object], largest_size: int, progress: "
              "collections.abc.Callable[[int, int], object] | None = None) -> int"),
      R"(Runs `work` once, and then compiles its operators for every count of rows or queries up to `largest_size`.

It uses all cores, calls `progress(done, total)` on this thread, and gives the number of plans that it made.)");
}

}  // namespace

void bind_operators(nb::module_& m) {
  bind_results(m);
  bind_plan_cache(m);
  m.def("operator_names", &operator_names, "The registered operators, in alphabetical order.");
  m.def("_signature_of", [](std::string_view name) { return operator_named(name).signature; });
  using Self = const BoundOperator&;
  nb::class_<BoundOperator>(m, "_Operator")
      .def(nb::init<std::string_view, const std::vector<std::string>&>(), "name"_a, "positional"_a)
      .def_prop_ro("description", [](Self bound) { return bound.op().description; })
      .def("call", &BoundOperator::call, AwaitedAtExit())
      .def("verify", &verify_arrays, AwaitedAtExit())
      .def("verify_samples", &verify_samples, WithoutGil())
      .def("time", &time_arrays, AwaitedAtExit())
      .def("tune", &tune_arrays, "args"_a, "keywords"_a, "candidates"_a, "file"_a.none(), AwaitedAtExit())
      .def("bundle",
           [](Self bound, const Target& target, const nb::dict& settings, nb::handle configuration) {
             const Call call = bound.sample(target, settings);
             const Settings pinned = to_settings(configuration);
             const GilReleased released;
             return operator_bundle(target, specialize(call), pinned);
           })
      .def("estimate",
           [](Self bound, const Device& device, const nb::dict& settings, nb::handle configuration,
              const EstimateOptions& options) {
             const Call call = bound.sample(device.target(), settings);
             const Settings pinned = to_settings(configuration);
             const GilReleased released;
             return estimate(Plan(device, call, pinned), call, options);
           })
      .def("tuned_bundle",
           [](Self bound, const Device& device, const nb::dict& settings, const TuningFile& file) {
             const Call call = bound.sample(device.target(), settings);
             const GilReleased released;
             return operator_bundle(TunedOn{device, file}, specialize(call));
           })
      .def("recorded_code",
           [](Self bound, const Target& target, std::string_view name, nb::handle code) {
             const int index = bound.op().signature.index_of(name);
             const Declaration& declaration = bound.op().signature.declarations[index];
             Call call(bound.op());
             call.set(index, to_code(declaration, code));
             return declaration.trace(call, target);
           })
      // For PyTorch's tracers, whose tensors have no memory.
      .def("result_type",
           [](Self bound, const std::string& output, const Shapes& shapes, const nb::dict& keywords) {
             return spelling_of(bound.result_type(output, shapes, keywords));
           })
      .def("output_expressions",
           [](Self bound, const std::string& output, const Shapes& shapes, const nb::dict& keywords) {
             nb::list extents;
             for (const SizeExpression& extent :
                  bound.declared(shapes, keywords).output_expressions(bound.op().signature.index_of(output)))
               extents.append(to_tuple(extent));
             return extents;
           })
      .def("check", [](Self bound, const Shapes& shapes,
                       const nb::dict& keywords) { bound.declared(shapes, keywords).check(); })
      .def("flops",
           [](Self bound, const Shapes& shapes, const nb::dict& keywords) {
             return flops_of(bound.declared(shapes, keywords).declare_outputs());
           })
      .def("shardings", [](Self bound, const Shapes& shapes, const nb::dict& keywords) {
        return bound.declared(shapes, keywords).shardings();
      });
  m.def("_require_dtype", [](std::string_view argument, Scalar found, const std::vector<Scalar>& choices) {
    require_dtype(argument, found, choices);
  });
  m.def("_refuse_device", &refuse_device);
  m.def("_element_of", [](nb::handle dtype) { return to_element(dtype).value(); });
}

}  // namespace wavesmith::python
