// What a chip cannot do is refused while the kernel is built, since LLVM would end the process on it.
#include "builder/refusal.hpp"
#include "wavesmith/builder/tma_add.hpp"

namespace wavesmith::test {
namespace {

struct Scene {
  explicit Scene(std::string_view target, KernelOptions options = {})
      : b("k", Target::named(target), options) {}

  [[nodiscard]] Value zeros(Scalar element, int length) const {
    return b.constant(vector_of(element, length), 0);
  }

  Builder b;
  Value global = b.param("global", pointer_to(f16));
  Value shared = b.shared("tile", f16, 4096, 1024);
};

TEST(Verifier, NamesTheChipsThatHaveAMissingOperation) {
  const Scene older("gfx942");
  EXPECT_REFUSED(amd::read_transposed(older.shared), "gfx942 has no `read_transposed`", "gfx950");
  EXPECT_REFUSED(hopper::copy_commit(older.b), "exists on sm_90a", "Feature::cp_async");
  EXPECT_REFUSED(amd::global_load_to_lds(older.shared, older.global, 16), "cannot copy 16 bytes",
                 "it copies 4");
  const Scene nvidia("sm_90a");
  EXPECT_REFUSED(amd::set_priority(nvidia.b, 1), "gfx942, gfx950");
  EXPECT_REFUSED(hopper::copy_async(nvidia.shared, nvidia.global, 12), "4, 8, 16");
}

TEST(Verifier, RefusesTheOtherFp8FamilyByName) {
  const Scene older("gfx942");
  EXPECT_REFUSED(cast(older.zeros(f32, 1), e4m3), "gfx942 cannot compute with e4m3", "e4m3fnuz and e5m2fnuz",
                 "convert");
  EXPECT_REFUSED(mma({16, 16, 32, e5m2}, older.zeros(e5m2, 8), older.zeros(e5m2, 8), older.zeros(f32, 4)),
                 "with e5m2");
  for (const char* name : {"gfx950", "sm_90a"}) {
    EXPECT_REFUSED(cast(Scene(name).zeros(e4m3fnuz, 1), bf16), "cannot compute with e4m3fnuz",
                   "e4m3 and e5m2");
  }
}

TEST(Verifier, CountsSharedMemoryAgainstTheChip) {
  for (const Target& target : Target::all()) {
    const Builder b("k", target);
    b.shared("most", u8, target.shared_bytes - 16);
    EXPECT_REFUSED(b.shared("rest", u8, 17), std::to_string(target.shared_bytes + 1));
    b.shared("rest", u8, 16);
    EXPECT_EQ(b.finish().shared_bytes(), target.shared_bytes);
  }
  const Builder b("k", Target::named("gfx942"));
  EXPECT_REFUSED(b.shared("stages", f16, 36864), "\"stages\"", "73728 bytes", "gfx942 has 65536",
                 "fewer stages");
  EXPECT_REFUSED(b.shared("tile", f64, INT64_MAX), "cannot have");
  EXPECT_REFUSED(b.shared("tile", f16, 0), "cannot have 0");
  EXPECT_REFUSED(b.shared("tile", f16, 8, 24), "power of two");
  EXPECT_REFUSED(b.shared("tile", i1, 8), "Use u8");
}

TEST(Verifier, ChecksTheBlockAndTheCluster) {
  EXPECT_REFUSED(Builder("k", Target::named("gfx950"), {.threads = 0}), "1 to 1024 threads, not 0");
  EXPECT_REFUSED(Builder("k", Target::named("sm_90a"), {.threads = 1025}), "not 1025");
  EXPECT_REFUSED(Builder("k", Target::named("gfx950"), {.cluster = 2}), "gfx950", "not 2");
  EXPECT_REFUSED(Builder("k", Target::named("sm_90a"), {.cluster = 9}), "1 to 8");
  EXPECT_REFUSED(Builder("k", Target::named("sm_90a"), {.min_blocks_per_unit = 9}),
                 "1 to 8 blocks of 256 threads");
  EXPECT_REFUSED(Scene("gfx950").b.block_id(3), "0 to 2, not 3");
  EXPECT_REFUSED(hopper::wgmma_commit(Scene("sm_90a", {.threads = 96}).b), "whole warpgroups");
}

TEST(Verifier, ChecksParameters) {
  const Builder b = Scene("sm_90a").b;
  EXPECT_REFUSED(b.param("global", i32), "already");
  EXPECT_REFUSED(b.param("p", i1), "cannot be i1");
  EXPECT_REFUSED(b.param("p", vector_of(f32, 2)), "cannot be f32x2");
  EXPECT_REFUSED(b.param("p", pointer_to(f32, AddressSpace::shared)), "cannot be shared f32*");
  EXPECT_REFUSED(b.tensor_param("t", {.rank = 6}), "1 to 5 axes");
  EXPECT_REFUSED(b.tensor_param("t", {.contiguous_axis = 2}), "no axis 2");
  EXPECT_REFUSED(b.tensor_param("t", {.alignment = 12}), "power of two");
  EXPECT_REFUSED(b.tensor_param("t", {.extent_multiple = 0}), "extent_multiple");
  EXPECT_REFUSED(b.tensor_param("t", {.max_pitch = 0}), "max_pitch");
}

TEST(Verifier, ChecksAtomics) {
  const Scene s("gfx950");
  const Value floats = bitcast(s.global, pointer_to(f32));
  EXPECT_REFUSED(s.b.atomic(AtomicOp::exchange, s.global, 1), "32 or 64 bits", "f16");
  EXPECT_REFUSED(s.b.atomic(AtomicOp::max, floats, 1), "bitcast the pointer");
  EXPECT_REFUSED(s.b.compare_exchange(floats, 1, 2), "bitcast the pointer");
  EXPECT_REFUSED(s.b.atomic(AtomicOp::add, floats, s.zeros(f16, 2)), "must be f32x2, not f16x2");
  EXPECT_REFUSED(s.b.atomic_store(floats, s.zeros(f32, 2)), "must be f32, not f32x2");
  EXPECT_REFUSED(s.b.atomic_load(floats, {Order::release}), "relaxed or acquires");
  EXPECT_REFUSED(s.b.atomic_store(floats, 1, {Order::acq_rel}), "relaxed or releases");
  EXPECT_REFUSED(s.b.fence(Order::relaxed, Scope::device), "orders nothing");
}

TEST(Verifier, ChecksAmdInstructions) {
  const Scene s("gfx950");
  const Value sums = s.zeros(f32, 4);
  EXPECT_REFUSED(mma({16, 16, 8, f16}, s.zeros(f16, 2), s.zeros(f16, 2), sums),
                 "no matrix instruction 16x16x8", "16x16x32 f16");
  EXPECT_REFUSED(mma({16, 16, 32, f16}, s.zeros(f16, 8), s.zeros(f16, 4), sums), "must be f16x8, not f16x4");
  EXPECT_REFUSED(amd::buffer_load({s.global, 64}, 0, 3), "not 6");
  EXPECT_REFUSED(amd::buffer_load({s.shared, 64}, 0), "a global pointer");
  EXPECT_REFUSED(amd::buffer_load({s.global, 64}, s.b.thread_id()), "must be u32, not i32");
  EXPECT_REFUSED(amd::wait_lds_copies(s.b, 64), "0 to 63");
  EXPECT_REFUSED(amd::set_priority(s.b, 4), "0 to 3");
  EXPECT_REFUSED(amd::scaled_mma({.size = 8}, s.zeros(u32, 8), s.zeros(u32, 8), sums), "16 or 32");
  EXPECT_REFUSED(amd::scaled_mma({.b_scale_byte = 4}, s.zeros(u32, 8), s.zeros(u32, 8), sums), "0 to 3");
  EXPECT_REFUSED(amd::scaled_mma({}, s.zeros(u32, 4), s.zeros(u32, 8), sums), "u32x4");
}

TEST(Verifier, ChecksHopperInstructions) {
  using namespace hopper;
  const Scene s("sm_90a");
  const Value descriptor = matrix_descriptor(s.shared, {});
  EXPECT_REFUSED(named_barrier(s.b, 0, 128), "1 to 15");
  EXPECT_REFUSED(named_barrier(s.b, 1, 48), "whole warps");
  EXPECT_REFUSED(named_barrier(s.b, 1, 512), "32 to 256");
  EXPECT_REFUSED(set_registers(s.b, 100), "a multiple of 8");
  EXPECT_REFUSED(mbarrier_init(s.shared, 1), "an mbarrier");
  EXPECT_REFUSED(mbarrier_init(s.b.shared("barrier", u64, 1), 0), "arrival count");
  EXPECT_REFUSED(load_matrices(s.shared, 3), "1, 2 or 4 matrices");
  EXPECT_REFUSED(matrix_descriptor(s.global, {}), "shared pointer");
  EXPECT_REFUSED(matrix_descriptor(s.shared, {.stride_bytes = 8}), "multiples of 16");
  EXPECT_REFUSED(wgmma(s.zeros(f32, 132), descriptor, descriptor), "up to 256");
  EXPECT_REFUSED(wgmma(s.zeros(f32, 4), descriptor, descriptor, {e4m3, false, true}), "K contiguous");
  EXPECT_REFUSED(wgmma(s.zeros(f32, 4), s.zeros(f16, 8), descriptor, {f16, true}), "cannot transpose");
}

TEST(Verifier, ChecksTensorMaps) {
  using namespace hopper;
  const Scene s("sm_90a", {.cluster = 2});
  const TensorParam tensor = s.b.tensor_param("t", {.element = f16, .alignment = 16});
  const Value barrier = s.b.shared("barrier", u64, 1);
  EXPECT_REFUSED(tensor_map(s.b.tensor_param("loose", {}), {8, 8}), "alignment = 16");
  EXPECT_REFUSED(tensor_map(tensor, {8}), "2 axes");
  EXPECT_REFUSED(tensor_map(tensor, {257, 8}), "1 to 256");
  EXPECT_REFUSED(tensor_map(tensor, {8, 4}), "rows of 8 bytes");
  EXPECT_REFUSED(tensor_map(tensor, {8, 128}, 128), "rows of 256 bytes");
  const TensorMap map = tensor_map(tensor, {8, 64}, 128);
  EXPECT_REFUSED(tma_load(s.shared, map, {0}, barrier), "1 coordinates");
  EXPECT_REFUSED(tma_load(s.shared, map, {0, 0}, barrier, 4), "0 to 3");
  EXPECT_REFUSED(tma_store(barrier, map, {0, 0}), "shared f16*");
  EXPECT_REFUSED(tma_add(s.shared, map, {0, 0}), "adds f32, not f16");
  EXPECT_REFUSED(tensor_map(Scene("gfx950").b.tensor_param("t", {.alignment = 16}), {8, 8}),
                 "gfx950 has no TMA");
}

}  // namespace
}  // namespace wavesmith::test
