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
    EXPECT_THAT(assembly.substr(barrier), testing::HasSubstr("buffer_wbl2 sc1\n\ts_waitcnt vmcnt(0)"));
  }
}

// No result can show these bits, since they only choose caches.
TEST(AmdCachePolicy, ReachesTheMachineCode) {
  for (int bits = 0; bits < 16; ++bits) {
    const amd::CachePolicy cache{
        .sc0 = (bits & 1) != 0, .sc1 = (bits & 2) != 0, .non_temporal = (bits & 4) != 0};
    const Builder b("policies", Target::named(bits < 8 ? "gfx942" : "gfx950"), {.threads = 64});
    const Value data = b.param("data", pointer_to(u32));
    const Value offset = cast(b.thread_id() * 4, u32);
    const Value lds = b.shared("lds", u32, 128);
    amd::buffer_load_to_lds(lds, {data, 256}, offset, 4, cache);
    amd::global_load_to_lds(lds + 64, data + b.thread_id(), 4, cache);
    b.barrier();
    const Value sum = b.load(lds + b.thread_id() * 2) + amd::buffer_load({data, 256}, offset, 1, cache);
    amd::buffer_store({data, 256}, offset, sum, cache);
    std::istringstream assembly(compile(b.finish()).assembly);
    int accesses = 0;
    for (std::string line; std::getline(assembly, line);) {
      if (!line.starts_with("\tbuffer_") && !line.starts_with("\tglobal_")) continue;
      ++accesses;
      EXPECT_EQ(line.find(" sc0") != std::string::npos, cache.sc0) << line;
      EXPECT_EQ(line.find(" sc1") != std::string::npos, cache.sc1) << line;
      EXPECT_EQ(line.find(" nt") != std::string::npos, cache.non_temporal) << line;
    }
    EXPECT_EQ(accesses, 4);
  }
}

}  // namespace
}  // namespace wavesmith::test
