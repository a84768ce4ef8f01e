// Each captured graph has its own workspace.
#include <set>

#include "common/devices.hpp"
#include "runtime/relay.hpp"

namespace wavesmith::test {
namespace {

using testing::ElementsAre;

class GraphWorkspaces : public OnDevice {
 protected:
  // Stores the address of its workspace.
  [[nodiscard]] BundleSpec locator() const {
    const Builder b("locate", target(), {.threads = 1});
    const Value out = b.param("out", pointer_to(u64));
    b.store(out, address_of(b.param("scratch", pointer_to(i32))));
    return {"locate",
            {{.name = "only",
              .launches = {{b.finish(), {"1"}, {{"scratch", BundleView()}}}},
              .workspace_bytes = "4096",
              .zeroed_bytes = "4"}}};
  }
};

TEST_P(GraphWorkspaces, LetGraphsOfOneStreamRunBesideEachOtherAndBesideIt) {
  const Bundle bundle(device(), relay(target(), device().name().starts_with("cuda") ? 100000 : 0));
  const Buffer out = device().allocate(i32, 4);
  const std::array streams = {device().create_stream(), device().create_stream(), device().create_stream()};
  const Stream& home = streams[0];
  bundle.run({home}, out.slice(0, 1), 9, 1);
  const Graph first = home.capture([&] { bundle.run({home}, out.slice(1, 1), 1, 1); });
  // The workspace grows within this capture.
  const Graph second = home.capture([&] {
    bundle.run({home}, out.slice(2, 1), 2, 1);
    bundle.run({home}, out.slice(3, 1), 3, 1000);
  });
  for (const int words : {1, 5000}) {
    home.fill(out, 0);
    home.synchronize();
    streams[1].launch(first);
    streams[2].launch(second);
    bundle.run({home}, out.slice(0, 1), 7, words);
    EXPECT_THAT(out.values(), ElementsAre(7, 1, 2, 3));
  }
}

TEST_P(GraphWorkspaces, AreSharedWithinACaptureAndPassOnWhenTheGraphIsGone) {
  const Bundle bundle(device(), locator());
  const Stream stream = device().create_stream();
  const Buffer out = device().allocate(u64, 4);
  const Graph kept = stream.capture([&] {
    bundle.run({stream}, out.slice(0, 1));
    bundle.run({stream}, out.slice(1, 1));
  });
  std::set<std::uint64_t> passing;
  // A driver tells us in its own time that a graph is gone, so go on until a workspace has passed on often.
  int reuses = 0;
  for (int round = 0; round < 5000 && reuses < 30; ++round) {
    const Graph brief = stream.capture([&] { bundle.run({stream}, out.slice(2, 1)); });
    stream.launch(kept);
    stream.launch(brief);
    bundle.run({stream}, out.slice(3, 1));
    const std::vector<std::uint64_t> places = out.download<std::uint64_t>();
    ASSERT_EQ(places[0], places[1]);
    ASSERT_EQ(std::set(places.begin(), places.end()).size(), 3);
    if (!passing.insert(places[2]).second) ++reuses;
  }
  EXPECT_EQ(reuses, 30);
  EXPECT_TRUE(!device().is_simulated() || passing.size() == 1);
}

WAVESMITH_TEST_ON(GraphWorkspaces, "sim:sm_90a", "emu:gfx942", "cuda", "hip");

}  // namespace
}  // namespace wavesmith::test
