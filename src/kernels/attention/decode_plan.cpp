// Paged decode's typed front door.
#include "kernels/attention/definition.hpp"

namespace wavesmith {

using namespace kernels;

namespace {

// In the order of the signature. With no sequences, a null buffer of lengths is an empty one.
std::array<ArgumentRef, 11> decode_references(const PagedDecodeArguments& given) {
  static const Tensor& no_lengths = *new Tensor(Tensor::dense({}, {0}));
  return {given.q,
          given.k,
          given.v,
          given.page_table,
          given.lengths.is_null() ? ArgumentRef(no_lengths) : ArgumentRef(given.lengths),
          given.o,
          given.scale,
          given.k_scale,
          given.v_scale,
          given.log_sum_exp};
}

std::array<ArgumentRef, 11> decode_references(const PagedDecodeArguments& given, const Plan& plan,
                                              const PagedDecodeOptions& options) {
  std::array<ArgumentRef, 11> list = decode_references(given);
  if (!given.scale) list[6] = usual_scale(plan.specialization().as<PagedDecodeSpec>().head_size);
  if (!options.rules.empty()) list.back() = given.rule_data;
  return list;
}

Specialization specialization_of(const PagedDecodeSpec& spec, const PagedDecodeOptions& options) {
  Call like(paged_attention_operator());
  like.declare("q", spec.element)
      .declare("k_pages", spec.cache_element)
      .declare("v_pages", spec.cache_element);
  like.declare("page_table", i32).declare("kv_lengths", i32);
  if (!options.rules.empty()) like.set("rules", Code{options.rules});
  return paged_specialization(like, spec);
}

}  // namespace

PagedDecodeSpec PagedDecodeSpec::of(const PagedDecodeArguments& arguments) {
  return specialize(Call(paged_attention_operator(), decode_references(arguments))).as<PagedDecodeSpec>();
}

PagedDecodePlan::PagedDecodePlan(const Device& device, const PagedDecodeSpec& spec,
                                 const PagedDecodeOptions& options)
    : plan_(device, specialization_of(spec, options), Settings::chosen_in(options)),
      options_(plan_.configuration().as(options)) {}

std::vector<Kernel> PagedDecodePlan::kernels() const { return kernels_of(plan_.recipe()); }

std::int64_t PagedDecodePlan::workspace_bytes(const PagedDecodeArguments& arguments) const {
  return plan_.workspace_bytes(decode_references(arguments, plan_, options_));
}

void PagedDecodePlan::run(const PagedDecodeArguments& arguments, const std::optional<Stream>& stream) const {
  plan_.run(decode_references(arguments, plan_, options_), {stream, arguments.workspace});
}

void paged_decode(const Device& device, const PagedDecodeArguments& arguments,
                  const PagedDecodeOptions& options) {
  const PagedDecodePlan plan(device, PagedDecodeSpec::of(arguments), options);
  plan.run(arguments);
  device.synchronize();
}

}  // namespace wavesmith
