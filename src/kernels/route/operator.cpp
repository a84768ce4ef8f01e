// The operator "route", which chooses each token's experts in a mixture of experts.
#include "kernels/route/definition.hpp"

namespace wavesmith::kernels {
namespace {

Signature route_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16, f32});
  s.dtype("bias_dtype", {f32, bf16, f16});
  const auto matrix = [](Declaration& tensor) {
    tensor.contiguous_rows().at_least(1).merging_leading_axes();
  };
  const std::vector<NamedAxis> chosen = {"tokens", {"top_k", "top_k"}};
  matrix(s.input("logits", {"tokens", "experts"}, "dtype", "The router's output."));
  matrix(s.output("weights", chosen, "f32", "The weight of each chosen expert."));
  matrix(s.output("expert_ids", chosen, "i32",
                  "The chosen experts, best first. They are distinct, and ties go to the lowest index."));
  s.input("bias", {"experts"}, "bias_dtype",
          "It is added to the scores for choosing, but not for the weights.")
      .optional()
      .dense();
  s.integer("top_k", {}, "How many experts each token takes. It is required.").within(1, max_route_choices);
  s.flag("renormalize", true, "Divides a token's weights by their sum.");
  s.choice("scoring", {"softmax", "sigmoid"}, "The function that turns the logits into scores.");
  s.integer("groups", 1, "Divides the experts into this many equal groups.").within(1, max_route_choices);
  s.integer("top_groups", {},
            "How many groups a token chooses from. A group's score is the sum of its two best biased scores, "
            "or its best score if there is no bias.")
      .within(1, max_route_choices);
  s.real("scale", 1, "Multiplies the weights, after they are renormalized.").within(-3.4e38, 3.4e38);
  s.define("candidates", "has_top_groups ? experts / groups * top_groups : experts");
  s.require("has_top_k", "\"top_k\" is missing.\n  It says how many experts each token takes.");
  s.require("experts <= 1024", "axis \"experts\" of \"logits\" is at most 1024, and it is {experts}.");
  s.require("experts % groups == 0",
            "\"groups\" must divide axis \"experts\" of \"logits\", which is {experts}.");
  s.require("has_top_groups ? top_groups <= groups : groups == 1",
            "\"groups\" needs \"top_groups\", which must not exceed it.");
  s.require("top_k <= candidates",
            "\"top_k\" exceeds the {candidates} experts that a token can choose from.");
  s.shardings = {{{"tokens"}}};
  return s;
}

Specialization specialize_route(const Call& call) {
  RouteSpec spec{call.axis("experts"), call.row_alignment("logits")};
  if (call.has("bias")) spec.alignment = std::min(spec.alignment, call.row_alignment("bias"));
  return {call, spec};
}

Operator define_route() {
  return {.name = "route",
          .description =
              "Chooses each token's experts and their weights: softmax top-k, or DeepSeek's grouped sigmoid. "
              "NaN ranks above every number, so it reaches the weights.",
          .signature = route_signature(),
          .specialize = specialize_route,
          .implementations = {{.name = "wave for each token",
                               .rank = among({"threads=128", "threads=64", "threads=256"}),
                               .build = build_route}},
          .reference = route_reference()};
}

const OperatorRegistration route_registration("route", define_route);

}  // namespace
}  // namespace wavesmith::kernels
