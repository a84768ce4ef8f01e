// The scalar unit's arithmetic: SOP1, SOP2, SOPC and SOPK.
#include <map>

#include "sim/emulator/bit_operations.hpp"
#include "sim/emulator/wave.hpp"

namespace wavesmith::sim::emu {
namespace {

enum class Form : U8 {
  plain,
  tests,    // SCC says whether the result is not zero.
  updates,  // The destination is also the first source.
};

struct ScalarOperation {
  U64 (*compute)(bool& condition, U64 a, U64 b);
  std::vector<Scalar> sources;
  Scalar result;  // i1 is SCC alone.
  Form form;
};

// The types of a function give the operands' widths. One that reads or sets SCC takes it first.
template <typename Function, typename Result, typename... Sources>
ScalarOperation describe(Form form) {
  const auto compute = [](bool& condition, U64 a, U64 b) -> U64 {
    return [&]<std::size_t... index>(std::index_sequence<index...>) {
      const std::array bits = {a, b};
      if constexpr (std::is_invocable_v<Function, bool&, Sources...>) {
        return Function{}(condition, static_cast<Sources>(bits[index])...);
      } else {
        return Function{}(static_cast<Sources>(bits[index])...);
      }
    }(std::index_sequence_for<Sources...>());
  };
  return {compute, {scalar_of<Sources>()...}, scalar_of<Result>(), form};
}

template <typename Function, typename Result, typename... Sources>
ScalarOperation deduce(Result (Function::*)(Sources...) const, Form form) {
  return describe<Function, Result, Sources...>(form);
}
template <typename Function, typename Result, typename... Sources>
ScalarOperation deduce(Result (Function::*)(bool&, Sources...) const, Form form) {
  return describe<Function, Result, Sources...>(form);
}

struct Table : std::map<std::string, ScalarOperation, std::less<>> {
  template <typename Function>
  void add(std::string_view name, std::string_view type, Function /*function*/, Form form = Form::plain) {
    emplace(std::string(name).append(type), deduce(&Function::operator(), form));
  }
};

template <typename T>
void add_bitwise(Table& table, std::string_view type) {
  using enum Form;
  constexpr U32 last = 8 * sizeof(T) - 1;
  table.add("mov", type, [](T a) { return a; });
  table.add("cmov", type, [](bool& c, T old, T a) { return c ? a : old; }, updates);
  table.add("cselect", type, [](bool& c, T a, T b) { return c ? a : b; });
  table.add("not", type, [](T a) { return ~a; }, tests);
  table.add("and", type, [](T a, T b) { return a & b; }, tests);
  table.add("or", type, [](T a, T b) { return a | b; }, tests);
  table.add("xor", type, [](T a, T b) { return a ^ b; }, tests);
  table.add("andn1", type, [](T a, T b) { return ~a & b; }, tests);
  table.add("andn2", type, [](T a, T b) { return a & ~b; }, tests);
  table.add("orn1", type, [](T a, T b) { return ~a | b; }, tests);
  table.add("orn2", type, [](T a, T b) { return a | ~b; }, tests);
  table.add("nand", type, [](T a, T b) { return ~(a & b); }, tests);
  table.add("nor", type, [](T a, T b) { return ~(a | b); }, tests);
  table.add("xnor", type, [](T a, T b) { return ~(a ^ b); }, tests);
  table.add("lshl", type, [](T a, U32 b) { return a << (b & last); }, tests);
  table.add("lshr", type, [](T a, U32 b) { return a >> (b & last); }, tests);
  table.add("bfm", type, [](U32 a, U32 b) { return ((T{1} << (a & last)) - 1) << (b & last); });
  table.add("brev", type, [](T a) { return reversed(a); });
  table.add("bcnt0_i32", type, [](T a) { return std::popcount(static_cast<T>(~a)); }, tests);
  table.add("bcnt1_i32", type, [](T a) { return std::popcount(a); }, tests);
  table.add("ff0_i32", type, [](T a) { return lowest_one<T>(~a); });
  table.add("ff1_i32", type, [](T a) { return lowest_one(a); });
  table.add("flbit_i32", type, [](T a) { return highest_one_from_top(a); });
  table.add("bitset0", type, [](T old, U32 a) { return old & ~(T{1} << (a & last)); }, updates);
  table.add("bitset1", type, [](T old, U32 a) { return old | T{1} << (a & last); }, updates);
  table.add("bitcmp0", type, [](T a, U32 b) { return !has_bit(a, b & last); });
  table.add("bitcmp1", type, [](T a, U32 b) { return has_bit(a, b & last); });
  table.add("wqm", type, [](T a) { return ((a | a >> 1 | a >> 2 | a >> 3) & ~T{0} / 15) * 15; }, tests);
}

template <typename T>
void add_ordered(Table& table, std::string_view type) {
  table.add("cmp_eq", type, [](T a, T b) { return a == b; });
  table.add("cmp_lg", type, [](T a, T b) { return a != b; });
  table.add("bfe", type, [](T a, U32 b) { return bit_field(a, b & 63, (b >> 16) & 127); }, Form::tests);
  if constexpr (std::is_signed_v<T>)
    table.add("ashr", type, [](T a, U32 b) { return a >> (b % (8 * sizeof(T))); }, Form::tests);
  if constexpr (sizeof(T) == 4) {
    table.add("cmp_gt", type, [](T a, T b) { return a > b; });
    table.add("cmp_ge", type, [](T a, T b) { return a >= b; });
    table.add("cmp_lt", type, [](T a, T b) { return a < b; });
    table.add("cmp_le", type, [](T a, T b) { return a <= b; });
    table.add("min", type, [](bool& c, T a, T b) { return c = a < b, c ? a : b; });
    table.add("max", type, [](bool& c, T a, T b) { return c = a >= b, c ? a : b; });
    table.add("mul_hi", type,
              [](T a, T b) { return static_cast<T>(static_cast<U64>(a) * static_cast<U64>(b) >> 32); });
  }
}

// Wraps an exact result, and says whether that changed it.
template <typename T>
T wrapped(bool& overflows, I64 exact) {
  overflows = exact != static_cast<T>(exact);
  return static_cast<T>(exact);
}

U32 magnitude(U32 bits) { return has_bit(bits, 31) ? -bits : bits; }

Table make_table() {
  Table table;
  add_bitwise<U32>(table, "_b32");
  add_bitwise<U64>(table, "_b64");
  add_ordered<U32>(table, "_u32");
  add_ordered<I32>(table, "_i32");
  add_ordered<U64>(table, "_u64");
  add_ordered<I64>(table, "_i64");
  table.add("add", "_u32", [](bool& c, U32 a, U32 b) { return wrapped<U32>(c, I64{a} + b); });
  table.add("sub", "_u32", [](bool& c, U32 a, U32 b) { return wrapped<U32>(c, I64{a} - b); });
  table.add("addc", "_u32", [](bool& c, U32 a, U32 b) { return wrapped<U32>(c, I64{a} + b + c); });
  table.add("subb", "_u32", [](bool& c, U32 a, U32 b) { return wrapped<U32>(c, I64{a} - b - c); });
  table.add("add", "_i32", [](bool& c, I32 a, I32 b) { return wrapped<I32>(c, I64{a} + b); });
  table.add("sub", "_i32", [](bool& c, I32 a, I32 b) { return wrapped<I32>(c, I64{a} - b); });
  table.add("lshl1_add", "_u32", [](bool& c, U32 a, U32 b) { return wrapped<U32>(c, I64{a} * 2 + b); });
  table.add("lshl2_add", "_u32", [](bool& c, U32 a, U32 b) { return wrapped<U32>(c, I64{a} * 4 + b); });
  table.add("lshl3_add", "_u32", [](bool& c, U32 a, U32 b) { return wrapped<U32>(c, I64{a} * 8 + b); });
  table.add("lshl4_add", "_u32", [](bool& c, U32 a, U32 b) { return wrapped<U32>(c, I64{a} * 16 + b); });
  table.add("mul", "_i32", [](U32 a, U32 b) { return a * b; });
  table.add("abs", "_i32", [](U32 a) { return magnitude(a); }, Form::tests);
  table.add("absdiff", "_i32", [](U32 a, U32 b) { return magnitude(a - b); }, Form::tests);
  table.add("flbit", "_i32", [](I32 a) { return first_unlike_sign(a); });
  table.add("flbit_i32", "_i64", [](I64 a) { return first_unlike_sign(a); });
  table.add("sext_i32", "_i8", [](I32 a) { return bit_field(a, 0, 8); });
  table.add("sext_i32", "_i16", [](I32 a) { return bit_field(a, 0, 16); });
  table.add("pack_ll", "_b32_b16", [](U32 a, U32 b) { return (a & 0xFFFF) | b << 16; });
  table.add("pack_lh", "_b32_b16", [](U32 a, U32 b) { return (a & 0xFFFF) | (b & 0xFFFF0000); });
  table.add("pack_hh", "_b32_b16", [](U32 a, U32 b) { return a >> 16 | (b & 0xFFFF0000); });
  table.add("bitreplicate", "_b64_b32", [](U32 a) {
    U64 result = 0;
    for_each_lane(a, [&](int bit) { result |= 3ULL << (2 * bit); });
    return result;
  });
  return table;
}

int words_of(Scalar format) { return bit_width(format) == 64 ? 2 : 1; }

// `s_and_saveexec_b64` and its kin: EXEC is the second source and takes the result.
Execute decode_exec_update(Decoder& decoder, const ScalarOperation& operation, bool saves_old) {
  const Operand to = decoder.destination(2);
  const Operand source = decoder.source(2, u64);
  decoder.instruction.writes.push_back({exec, 2});
  return [=, compute = operation.compute](EmulatedWave& wave) {
    bool unused = false;
    const U64 old = wave.active();
    const U64 lanes = compute(unused, wave.read(source), old);
    wave.write(to, saves_old ? old : lanes);
    wave.write({exec, 2}, lanes);
    wave.scalars[scc] = lanes != 0 ? 1 : 0;
  };
}

// M0 is added to the number of the source, or of the destination.
Execute decode_relative_move(Decoder& decoder) {
  const int words = decoder.name.ends_with("64") ? 2 : 1;
  const Operand to = decoder.destination(words);
  const Operand from = decoder.source(words, words == 2 ? u64 : u32);
  decoder.implicit_source({m0, 1});
  decoder.instruction.timing.uses_m0_early = true;
  return [=, moves_source = decoder.name.starts_with("s_movrels")](EmulatedWave& wave) {
    const U64 first = U64{wave.scalars[m0]} + (moves_source ? from : to).first;
    if (first + words > vcc) fault("M0 moves this operand out of the scalar registers.");
    const Operand moved{static_cast<int>(first), words};
    wave.write(moves_source ? to : moved, wave.read(moves_source ? moved : from));
  };
}

}  // namespace

Execute decode_scalar(Decoder& decoder) {
  static const Table table = make_table();
  std::string_view name = decoder.name;
  if (!take_prefix(name, "s_")) return nullptr;
  if (name.starts_with("movrel")) return decode_relative_move(decoder);
  if (const bool saves = take_suffix(name, "_saveexec_b64"); saves || take_suffix(name, "_wrexec_b64"))
    return decode_exec_update(decoder, table.at(std::string(name) + "_b64"), saves);

  // SOPK is an ordinary operation whose last source is 16 bits of the instruction.
  std::string key(name);
  const std::size_t stem = key.find('_');
  const bool has_immediate = stem != std::string::npos && key[stem - 1] == 'k' && !key.starts_with("pack") &&
                             !key.starts_with("quadmask");
  if (has_immediate)
    key = key.starts_with("movk")    ? "mov_b32"
          : key.starts_with("cmovk") ? "cmov_b32"
                                     : key.erase(stem - 1, 1);
  const auto found = table.find(key);
  if (found == table.end()) return nullptr;
  const ScalarOperation& operation = found->second;

  const Operand to =
      operation.result == i1 ? Operand{scc, 1} : decoder.destination(words_of(operation.result));
  const bool updates = operation.form == Form::updates ||
                       (has_immediate && operation.result != i1 && operation.sources.size() == 2);
  std::array<Operand, 2> sources;
  for (std::size_t i = 0; i < operation.sources.size(); ++i) {
    if (i == 0 && updates) {
      sources[i] = decoder.implicit_source(to);
    } else if (has_immediate && i + 1 == operation.sources.size()) {
      const U16 bits = decoder.immediate();
      sources[i].constant = name.ends_with("_i32") ? sign_extend(bits, 16) : bits;
    } else {
      sources[i] = decoder.source(words_of(operation.sources[i]), operation.sources[i]);
    }
  }
  return [&operation, to, sources](EmulatedWave& wave) {
    bool condition = wave.scalars[scc] != 0;
    const U64 result = operation.compute(condition, wave.read(sources[0]), wave.read(sources[1]));
    wave.scalars[scc] = (operation.form == Form::tests ? result != 0 : condition) ? 1 : 0;
    wave.write(to, result);
  };
}

}  // namespace wavesmith::sim::emu
