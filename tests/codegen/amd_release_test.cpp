#include "common/devices.hpp"

namespace wavesmith::test {
namespace {

// A release waits only for the stores of its own wave, so the others must finish theirs at the barrier before
// it.
TEST(AmdBarrier, FinishesEveryWavesStoresBeforeAFlagIsReleased) {
  for (const char* name : {"gfx942", "gfx950"}) {
    const Builder b("publish", Target::named(name));
    const Value data = b.param("data", pointer_to(i32));
    b.store(data + 1 + b.thread_id(), 7);
    b.barrier();
    b.when(b.thread_id() == 0, [&] { b.atomic_store(data, 1, {Order::release}); });
    const std::string assembly = compile(b.finish()).assembly;
    const std::size_t store = assembly.find("global_store");
    const std::size_t barrier = assembly.find("s_barrier");
    ASSERT_LT(store, barrier) << assembly;
    EXPECT_THAT(assembly.substr(store, barrier - store), testing::HasSubstr("vmcnt(0)"));
    EXPECT_THAT(assembly.substr(barrier), testing::HasSubstr("buffer_wbl2"));
  }
}

}  // namespace
}  // namespace wavesmith::test
