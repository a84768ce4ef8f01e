#include "front_door.hpp"

#include "wavesmith/kernels/gemm.hpp"

namespace wavesmith::cli {
namespace {

Settings with_gemm_types(const Settings& given, bool is_timed) {
  Settings usual = Settings::parse("dtype=bf16").with(given);
  const std::string dtype = *usual.find("dtype");
  if (given.find("fast_fp8_accumulation") != nullptr && given.get<bool>("fast_fp8_accumulation") &&
      dtype != "fp8" && !is_fp8(scalar_named(dtype)))
    throw Error("fast fp8 accumulation needs an fp8 --dtype, such as e4m3.");
  const char* accumulator = dtype == "f64" ? "f64" : "f32";
  usual.set("out_dtype", std::string(is_timed ? "bf16" : accumulator));
  return usual.with(given);
}

}  // namespace

const FrontDoor& front_door_of(const Operator& op) {
  static const FrontDoor gemm = {
      .pins = {{"schedule", "How blocks take tiles: auto (default), tiles, persistent or stream-k", "auto"},
               {"reduction", "How Stream-K adds partial tiles: ordered (default, repeatable) or atomic",
                "ordered"},
               {"blocks", "The grid size of a persistent or Stream-K launch"},
               {"splits", "The number of split-K splits; it implies stream-k"},
               {"stages", "The number of pipeline stages in shared memory"}},
      .is_matmul = true,
      .json_names = {{"batch", "batches"}, {"fast_fp8_accumulation", "fast_fp8_sums"}},
      .with_usual_types = with_gemm_types,
      .is_calibrated =
          [](const Target& target, const Specialization& spec) {
            return rank_gemm(target, spec.as<GemmSpec>()).is_calibrated;
          },
      .open_baseline = open_vendor_gemm};
  static const FrontDoor attention = {
      .pins = {{"tile_queries", "The number of queries that a block takes"},
               {"tile_keys", "The number of keys that a block takes in each step"},
               {"stages", "The number of pipeline stages in shared memory"}},
      .json_names = {{"kv_heads", "key_heads"}, {"kv_length", "keys"}, {"head_dim", "head_size"}},
      .column_synonyms = {{"length", "queries"},
                          {"key_heads", "kv_heads"},
                          {"keys", "kv_length"},
                          {"head_size", "head_dim"}}};
  static const FrontDoor none;
  if (op.name == "gemm") return gemm;
  return op.name == "attention" ? attention : none;
}

}  // namespace wavesmith::cli
