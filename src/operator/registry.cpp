// The operators by name. A definition is never freed, since calls and plans point at it.
#include <deque>
#include <map>
#include <mutex>
#include <set>

#include "ir/verifier.hpp"
#include "operator/shape_rules.hpp"
#include "support/fail.hpp"
#include "support/fork_safe_mutex.hpp"

namespace wavesmith {
namespace {

class DefinitionCheck {
 public:
  explicit DefinitionCheck(const Operator& op) : op_(op), signature_(op.signature) {}

  void run() {
    constexpr std::size_t max_declarations = 256;
    if (signature_.declarations.size() > max_declarations)
      fail("it has {} arguments, and the limit is {}.", signature_.declarations.size(), max_declarations);
    for (const DTypeVariable& variable : signature_.dtypes) check(variable);
    for (const Declaration& declaration : signature_.declarations) check(declaration);
    for (const std::string& axis : signature_.free_axes()) check_axis(axis);
    for (const auto& [name, formula] : signature_.definitions) claim("definition", name);
    const auto is_required_output = [](const Declaration& declaration) {
      return declaration.is_output() && declaration.presence == Declaration::Presence::required;
    };
    if (std::ranges::none_of(signature_.declarations, is_required_output)) fail("it has no required output.");
    if (op_.implementations.empty()) fail("it has no implementation.");
    for (const Implementation& implementation : op_.implementations) {
      if (!implementation.build) fail("its implementation \"{}\" has no `build`.", implementation.name);
    }
    if (op_.shared_plan && op_.guides.empty())
      fail("`shared_plan` needs the field that varies, in `guides`.");
    for (const Sharding& sharding : signature_.shardings) check(sharding);
    check_formulas();
  }

 private:
  void claim(std::string_view what, const std::string& name) {
    ir::verify_name(what, name, {});
    if (!names_.insert(name).second) fail("it gives the name \"{}\" two meanings.", name);
  }

  void check_axis(const std::string& name) {
    claim("axis", name);
    const auto shows_it = [&](const Declaration& tensor) {
      return std::ranges::count(tensor.axes, name, &NamedAxis::name) > 0 &&
             (tensor.strides != Declaration::Strides::dense || tensor.axes.size() == 1);
    };
    if (std::ranges::none_of(signature_.declarations, shows_it)) {
      fail(
          "only dense tensors of several axes have the axis \"{}\", and a bundle sees only their sizes.\n"
          "  Declare one of them with `contiguous_rows` instead.",
          name);
    }
  }

  void check(const DTypeVariable& variable) {
    if (!variable.follows.empty() && !names_.contains(variable.follows))
      fail("\"{}\" follows \"{}\", which is not an earlier dtype variable.", variable.name, variable.follows);
    claim("dtype variable", variable.name);
    if (variable.choices.empty()) fail("the dtype variable \"{}\" has no choices.", variable.name);
  }

  void check(const Declaration& declaration) {
    using enum Declaration::Kind;
    claim("parameter", declaration.name);
    for (const auto* names : {&declaration.in_place_inputs, &declaration.keeping_arguments}) {
      for (const std::string& name : *names) std::ignore = signature_.index_of(name);
    }
    if (!declaration.companion.empty()) std::ignore = signature_.index_of(declaration.companion);
    const bool is_number = declaration.kind == integer || declaration.kind == real;
    if ((declaration.is_run_time || declaration.range) && !is_number)
      fail("\"{}\" is not a number, so it can have no range, and cannot be `at_run_time`.", declaration.name);
    if (declaration.range)
      Call(op_).set(declaration.name, declaration.default_value);  // It checks the range.
    if (declaration.computed_default && declaration.kind != real)
      fail("\"{}\" is not a real number, so its default cannot be computed.", declaration.name);
    if (declaration.kind == code && !declaration.trace)
      fail("the code \"{}\" has no `trace`.", declaration.name);
    for (const std::string& word : declaration.choices) ir::verify_name("choice", word, {});
    if (!declaration.is_tensor()) return;
    const auto rank = std::ssize(declaration.axes);
    if (rank > detail::max_rank || declaration.least_rank < 1 || declaration.least_rank > rank) {
      fail("a tensor has 1 to {} axes, of which at least one must be given; \"{}\" has {}, and needs {}.",
           detail::max_rank, declaration.name, rank, declaration.least_rank);
    }
    for (const NamedAxis& axis : declaration.axes) ir::verify_name("axis", axis.name, {});
    if (signature_.find_dtype(declaration.dtype) == nullptr && declaration.dtype != "any")
      std::ignore = scalar_named(declaration.dtype);
  }

  void check(const Sharding& sharding) const {
    for (const std::string& name : sharding.axes) {
      const auto has_axis = [&](const Declaration& one) {
        return std::ranges::count(one.axes, name, &NamedAxis::name) > 0;
      };
      if (std::ranges::none_of(signature_.declarations, has_axis))
        fail("it shards \"{}\", which no tensor has.", name);
    }
    for (const std::string& name : sharding.addends) std::ignore = signature_.index_of(name);
  }

  // With the fewest arguments that a call can have, since a rule must not read one that is absent.
  void check_formulas() const {
    Call fewest(op_);
    for (const Declaration& declaration : signature_.declarations) {
      if (declaration.is_tensor() && declaration.presence == Declaration::Presence::required)
        fewest.declare(declaration.name, f32);
    }
    const detail::ShapeRules parsed(fewest);
    std::ignore = fewest.shardings();
  }

  const Operator& op_;
  const Signature& signature_;
  std::set<std::string> names_;
};

void check_definition(const Operator& op) {
  ir::verify_name("operator", op.name, {});
  try {
    DefinitionCheck(op).run();
  } catch (const Error& error) {
    fail("the operator \"{}\" cannot be registered: {}", op.name, error.what());
  }
}

struct Registry {
  struct Entry {
    Operator (*define)() = nullptr;
    const Operator* made = nullptr;
  };

  // Operators register while statics are being made, and may be used while they are being destroyed.
  static Registry& get() {
    static Registry& registry = *new Registry();
    return registry;
  }

  std::mutex mutex;
  std::map<std::string, Entry, std::less<>> entries;
  std::deque<Operator> definitions;
};

template <typename Work>
decltype(auto) with_registry(const Work& work) {
  Registry& registry = Registry::get();
  const ForkDelay delay;
  const std::lock_guard lock(registry.mutex);
  return work(registry);
}

}  // namespace

OperatorRegistration::OperatorRegistration(const char* name, Operator (*define)()) {
  Registry& registry = Registry::get();
  const std::lock_guard lock(registry.mutex);
  const auto [entry, is_new] = registry.entries.try_emplace(name, Registry::Entry{define});
  // An exception here would end the program before `main`, so the clash is told when the name is used.
  if (!is_new) entry->second = {[]() -> Operator { fail("two operators were registered under this name."); }};
}

const Operator& register_operator(Operator definition) {
  check_definition(definition);
  return *with_registry([&](Registry& registry) {
    Registry::Entry& entry = registry.entries[definition.name];
    if (entry.define != nullptr)
      fail("there is already an operator \"{}\".\n  Choose another name.", definition.name);
    return entry.made = &registry.definitions.emplace_back(std::move(definition));
  });
}

const Operator& operator_named(std::string_view name) {
  const Registry::Entry found = with_registry([&](Registry& registry) {
    const auto entry = registry.entries.find(name);
    return entry != registry.entries.end() ? entry->second : Registry::Entry();
  });
  if (found.made != nullptr) return *found.made;
  if (found.define == nullptr)
    fail("\"{}\" is not an operator.\n  The operators are {}.", name, joined(operator_names()));
  Operator definition = found.define();
  if (definition.name != name) fail("the operator \"{}\" was registered as \"{}\".", definition.name, name);
  check_definition(definition);
  return *with_registry([&](Registry& registry) {
    Registry::Entry& entry = registry.entries.find(name)->second;
    if (entry.made == nullptr) entry.made = &registry.definitions.emplace_back(std::move(definition));
    return entry.made;
  });
}

std::vector<std::string> operator_names() {
  return with_registry([](Registry& registry) {
    std::vector<std::string> names;
    for (const auto& [name, entry] : registry.entries) names.push_back(name);
    return names;
  });
}

}  // namespace wavesmith
