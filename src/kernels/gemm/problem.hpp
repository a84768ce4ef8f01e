// What every GEMM kernel shares: the parameters, the walk over tiles, the scales and the epilogue. B is seen
// as W, its N×K transpose, so that both operands have K along their columns.
#pragma once

#include "kernels/gemm/embedded.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {

// One block's next job: some of the K steps of one tile. The values are i32.
struct Piece {
  Value row;  // In tiles, like `column`.
  Value column;
  Value a_batch;
  Value w_batch;  // Or the group.
  Value c_batch;
  Value first_row;  // Of A and C: the tiles' rows count from here.
  Value rows;       // How many there are from there on.
  Steps steps;
  std::optional<TileWork> work = {};  // Unless it is a group's.
};

// A GEMM's coordinates are 32-bit, which saves much scalar arithmetic on chips that have a scalar unit.
MatrixView gemm_view(const Builder& b, const MatrixView& view);

// What sets an embedded GEMM's kernels apart. The defaults are those of the operator "gemm".
struct Embedding {
  std::string name = "gemm";
  ViewMaker a = nullptr;  // These are unset for tensors.
  ViewMaker b = nullptr;
  ViewMaker c = nullptr;
  bool has_bias_for_each_batch = false;
};

// An operand with three axes. If it is implicit, it has only a format and extents, which are the i32
// parameters NAME_0, NAME_1 and NAME_2.
TensorParam operand_param(const Builder& b, const std::string& name, const TensorFormat& format,
                          bool is_implicit);

// The parameters that turn sums into C.
class Output {
 public:
  // The kernel's parameters must come in the order in which a plan passes them.
  // `depth` is an integer that is 0 if K is.
  Output(const Builder& b, const GemmSpec& spec, bool applies_epilogue, const Value& depth,
         const Embedding& embedding);

  // 0 if alpha is, and otherwise `count`. As in BLAS, A and B are then not read, and may hold NaN.
  [[nodiscard]] Value unless_alpha_is_zero(const Value& count) const;

  // Applies the epilogue to some slots of a tile, and gives them in C's type. If it is gated, `up` has the
  // same slots of the second half.
  [[nodiscard]] RegisterTile finish(const Piece& piece, const RegisterTile& sums, const Value& up = {}) const;
  // What scales a step's product. `w_shift` moves the tile along N.
  [[nodiscard]] Value step_scales(const Piece& piece, const RegisterTile& like, const Value& w_shift,
                                  const Value& k_block) const;
  // The scale of one row of A or W, whose index is kept inside the matrix.
  [[nodiscard]] Value scale_at(Side side, const Piece& piece, const Value& index, const Value& k_block) const;
  [[nodiscard]] MatrixView whole() const { return implicit_ ? *implicit_ : MatrixView(c); }
  [[nodiscard]] MatrixView part_for(const Piece& piece) const {
    return implicit_ ? *implicit_ : view_of(c, piece);
  }

  TensorParam c;
  std::optional<TensorParam> a_scales, w_scales;

 private:
  [[nodiscard]] MatrixView view_of(const TensorParam& tensor, const Piece& piece) const;
  [[nodiscard]] Value scales_of(Side side, const Piece& piece, const RegisterTile& like, const Value& shift,
                                const Operand& k_block) const;
  [[nodiscard]] Value first_scale(Side side, const Piece& piece, const Operand& k_block) const;
  [[nodiscard]] Value linear_part(const Piece& piece, const RegisterTile& sums, const Value& w_shift) const;
  [[nodiscard]] Value bias_of(const Piece& piece, const RegisterTile& sums, const Value& w_shift) const;

  Builder b_;
  const GemmSpec& spec_;
  bool applies_epilogue_;
  bool has_bias_for_each_batch_;
  std::optional<MatrixView> implicit_;
  Value depth_, bias_, alpha_, beta_;
  std::vector<TensorParam> inputs_;
};

class Problem {
 public:
  Problem(const Builder& builder, const GemmSpec& problem_spec, const GemmConfig& chosen,
          const Embedding& embedding);

  // Only the device sees the sizes of groups, so no error can be thrown for bad ones. They make C NaN, and
  // leave no pieces. The whole block calls this, before `for_each_piece`.
  void check_group_sizes();
  // Runs `body` for each of this block's pieces. Specialised warps each call it, and see the same ones.
  void for_each_piece(const std::function<void(const Piece&)>& body) const;

  [[nodiscard]] MatrixView view_of_a() const { return implicit_a_ ? *implicit_a_ : gemm_view(b, a); }
  // A's, and then one for each half of W's tile.
  [[nodiscard]] std::vector<TileLoader> loaders() const;
  [[nodiscard]] std::vector<TileLoader> loaders(const MatrixView& a_view, const MatrixView& w_view,
                                                int a_depth, int w_depth) const;
  [[nodiscard]] std::vector<TileStrip> strips(std::span<const TileLoader> from, const Piece& piece) const;
  // How far along N a half lies from where tile `piece.column` of that width would.
  [[nodiscard]] Value w_shift(const Piece& piece, int half) const;

  using Convert = std::function<RegisterTile(const RegisterTile& part)>;
  using Store = std::function<void(const MatrixView& to, const TileIndex& index, const RegisterTile& tile,
                                   const Convert&)>;
  // Meets any other blocks that share the tile through the schedule, and has one of them store it.
  // Without `store`, each thread stores its own elements.
  void complete(const Piece& piece, const std::vector<RegisterTile>& halves,
                const Store& store = nullptr) const;
  // Some slots of a tile that is complete and not gated.
  void store_part(const Piece& piece, const RegisterTile& part) const;

  Builder b;
  const GemmSpec& spec;
  const GemmConfig& config;
  TensorParam a, w;
  Output output;

 private:
  [[nodiscard]] Cell<Value> place_in_cluster() const;
  [[nodiscard]] Piece piece_at(const Cell<Value>& tile, const Value& batch, const Steps& steps) const;
  void for_each_groups_piece(const std::function<void(const Piece&)>& body) const;

  std::optional<MatrixView> implicit_a_, implicit_b_;
  Value columns_;  // Of tiles, or of clusters of them.
  Value steps_;
  Value group_sizes_;
  Value groups_are_valid_;
  std::optional<TileSchedule> schedule_;
};

// The sums of one piece, for each half of W's tile, with rows along M.
class Sums {
 public:
  Sums(const Problem& problem, const Mma& mma, const Piece& piece);

  // Adds a step's product. `tiles` come from `Problem::loaders`.
  void add(const std::vector<SharedTile>& tiles);
  void add(int half, const Mma::Fragments& fragments) { mma_.accumulate(accumulators_.at(half), fragments); }
  [[nodiscard]] std::vector<RegisterTile> finish();

 private:
  [[nodiscard]] RegisterTile upright(RegisterTile tile) const;

  const Problem& problem_;
  const Mma& mma_;
  const Piece& piece_;
  std::vector<Accumulator> accumulators_;
  std::vector<Var> promoted_;
  Var step_;
};

// Loads a tile by quadrants, with `depth` stored elements of K in a step.
class Quadrants {
 public:
  Quadrants(const Problem& problem, int depth);

  [[nodiscard]] Shape shape() const { return shape_; }
  // W's fragments stay in registers through both phases, so a wave has few of its columns.
  [[nodiscard]] Shape waves() const { return {256 / shape_.columns, shape_.columns / 32}; }
  // `upper` reads A's upper half and both halves of W, and `lower` A's lower half.
  void run(const Piece& piece, amd::Phase upper, amd::Phase lower,
           const Builder::Body& after_start = nullptr) const;
  // `sums` has the slots of one quadrant after another, row by row.
  void complete(const Piece& piece, const Layout& layout, const Value& sums) const;

 private:
  const Problem& problem_;
  Shape shape_;
  TileLoader upper_, left_;  // Each loads the other half too.
  amd::PhasedPipeline pipeline_;
};

// The halves of a tile, as one.
RegisterTile side_by_side(const std::vector<RegisterTile>& halves);

// Each takes a `packed_spec`.
Kernel build_gemm(const Target& target, const GemmSpec& spec, const GemmConfig& config,
                  const Embedding& embedding = {});
void multiply_multistage(const Problem& problem);
void multiply_by_quadrants(const Problem& problem);
void multiply_scaled_quadrants(const Problem& problem);
void multiply_mx(const Problem& problem);
void multiply_mx_by_quadrants(const Problem& problem);
void multiply_by_fma(const Problem& problem);

// The kernels before and after it. Each is launched with a block for each `tile` of what it writes.
struct SideKernel {
  Kernel kernel;
  Shape tile;
};
// Copies a batch of matrices whose columns count K into rows that are aligned, and end in zeros.
SideKernel build_packing(const Target& target, Side side, TensorFormat from);
// Adds up the parts that the `second_kernel` fix-up leaves, and applies the epilogue.
SideKernel build_fix_up(const Target& target, const GemmSpec& spec, const Embedding& embedding);

}  // namespace wavesmith::kernels
