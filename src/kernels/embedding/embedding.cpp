// The operator "embedding": each token takes one row of a table.
#include <bit>
#include <cmath>
#include <numeric>

#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

struct EmbeddingSpec {
  std::int64_t hidden = 0;
  int vector = 1;  // Elements to an access.

  void fields(auto visit) {
    visit("hidden", hidden);
    visit("vector", vector);
  }
};

Signature embedding_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16, f32});
  s.dtype("id_dtype", {i32, i64});
  s.input("table", {"vocabulary", "hidden"}, "dtype", "A row for each id.").contiguous_rows();
  s.input("ids", {"tokens"}, "id_dtype", "Each token's id. One that is out of range gives a row of NaN.")
      .merging_leading_axes();
  s.output("y", {"tokens", "hidden"}, "dtype", "The result.").contiguous_rows().merging_leading_axes();
  s.real("scale", {}, "Multiplies the rows in f32, as Gemma does.").within(-3.4e38, 3.4e38);
  s.shardings = {{{"tokens"}}, {{"hidden"}}};
  return s;
}

Specialization specialize_embedding(const Call& call) {
  const std::int64_t hidden = call.axis("hidden");
  const int widest =
      std::min(call.row_alignment("table"), call.row_alignment("y")) / byte_size(call.dtype("y"));
  return {call, EmbeddingSpec{hidden, static_cast<int>(std::gcd(hidden, std::max(widest, 1)))}};
}

std::vector<BundleVariant> build_embedding(const Target& target, const Specialization& given,
                                           const Settings& configuration) {
  const auto [hidden, vector] = given.as<EmbeddingSpec>();
  const Scalar element = given.dtype("y");
  const int threads = configuration.get<int>("threads");
  // Each thread moves up to four vectors, which all wait for the same id.
  const std::int64_t vectors = std::max<std::int64_t>(hidden / vector, 1);
  const std::int64_t across = ceil_div(vectors, std::int64_t{4} * threads);
  const Shape shape{1, static_cast<int>(ceil_div(vectors, across * threads)) * threads * vector};

  const Builder b("embedding", target, {.threads = threads});
  const TensorFormat format{
      .element = element, .alignment = vector * byte_size(element), .extent_multiple = vector};
  const TensorParam table = b.tensor_param("table", format), y = b.tensor_param("y", format);
  const TensorParam ids = b.tensor_param("ids", {given.dtype("ids"), 1, std::nullopt});
  // In this order, so that no kernel of a step starts while the previous step still writes its tables.
  follow_previous_kernel(b);
  const Value token = b.block_id() / across, part = b.block_id() % across;
  const Value id = cast(b.load(ids.data + token * ids.strides[0]), i64);
  const Value is_valid = id >= 0 && id < table.extents[0];
  b.expect(is_valid, "token {} has the id {}, and \"table\" has {} rows", {token, id, table.extents[0]});
  Tile row = load(b, table, {select(is_valid, id, 0), part}, shape, {.fill = NAN, .mask = is_valid});
  if (given.has("scale")) row = cast(row, f32) * given.real("scale");
  store(b, y, {token, part}, row);
  return {{.name = "usual", .launches = {{b.finish(), {"tokens * " + std::to_string(across)}}}}};
}

void compare_embedding(const Call& call, Comparison& comparison) {
  const HostTensor& table = comparison.input("table");
  const double scale = call.has("scale") ? call.real("scale") : 1, error = call.has("scale") ? 0x1p-22 : 0;
  const auto chosen = comparison.choose({call.axis("tokens"), call.axis("hidden")}, 100);
  for (const std::int64_t token : chosen[0]) {
    const double id = comparison.input("ids")(token);
    const bool is_valid = id >= 0 && id < static_cast<double>(table.extents[0]);
    for (const std::int64_t i : chosen[1]) {
      const double y = is_valid ? table(static_cast<std::int64_t>(id), i) * scale : NAN;
      comparison.expect("y", {token, i}, {y, error * std::abs(y)});
    }
  }
}

std::optional<std::vector<double>> generate_token_ids(const Call& call, std::string_view input,
                                                      std::mt19937_64& random) {
  if (input != "ids") return std::nullopt;
  const auto vocabulary = static_cast<std::uint64_t>(std::max<std::int64_t>(call.axis("vocabulary"), 1));
  std::vector<double> ids(call.axis("tokens"));
  for (double& id : ids) id = static_cast<double>(random() % vocabulary);
  return ids;
}

Operator define_embedding() {
  return {.name = "embedding",
          .description = "Embedding lookup: row i of y is row ids[i] of the table.",
          .signature = embedding_signature(),
          .specialize = specialize_embedding,
          .implementations = {{.name = "block for each token",
                               .rank = among({"threads=128", "threads=256", "threads=64"}),
                               .build = build_embedding}},
          .reference = {
              .compute = compare_embedding,
              .samples = {"vocabulary=11 hidden=576 tokens=5",
                          "vocabulary=3 hidden=601 tokens=2 dtype=f32 id_dtype=i64 scale=1.5"},
              .generate = generate_token_ids,
              .bytes = [](const Call& call) {
                const auto row = static_cast<double>(call.axis("hidden") * byte_size(call.dtype("y")));
                return static_cast<double>(call.axis("tokens")) * (2 * row + byte_size(call.dtype("ids")));
              }}};
}

const OperatorRegistration embedding_registration("embedding", define_embedding);

}  // namespace
}  // namespace wavesmith::kernels
