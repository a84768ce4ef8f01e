// A Value that is assigned across the edge of a body is refused, and a body's own temporaries are not.
#include <deque>
#include <map>

#include "builder/refusal.hpp"

namespace wavesmith::test {
namespace {

class BodyEdges : public testing::Test {
 public:
  using Body = Builder::Body;

  void add(const Value& pointer) { sum += b.load(pointer); }
  void loop(const Body& body) const {
    b.for_range(0, 4, [&](const Value&) { body(); });
  }
  void never(const Body& body) const { b.when(b.thread_id() < 0, body); }

  // The sum, where x holds 1, 2, 3 and 4.
  int run() {
    b.store(b.param("out", pointer_to(i32)), sum);
    const Device device = Device::open("sim:gfx950");
    const Buffer out = device.allocate(i32, 1);
    device.load(b.finish()).launch({}, device.upload(std::vector{1, 2, 3, 4}), out);
    return out.download<int>()[0];
  }

  void expect_next_pass_refused(const Body& body, SourceLocation where = here()) const {
    expect_parts(error_of([&] { loop(body); }), {"crossings_test.cpp", "every pass", "`b.var(...)`"}, where);
  }
  static void expect_read_refused(const Body& read, SourceLocation where = here()) {
    expect_parts(error_of(read), {"crossings_test.cpp", "assigned inside", "`b.var(...)`"}, where);
  }

  const Builder b{"k", Target::named("gfx950"), {.threads = 64}};
  const Value x = b.param("x", pointer_to(i32));
  const Value second = x + 1;
  Var sum = b.var(0);
};

TEST_F(BodyEdges, TheErrorNamesTheLoopAndBothValues) {
  const int line = here().line;
  Value p = x + 2;
  const auto body = [&](const Value&) { p = p + 1; };
  const auto at = [&](int offset) { return "crossings_test.cpp:" + std::to_string(line + offset); };
  EXPECT_REFUSED(b.for_range(0, 4, body), "the Value from " + at(1), "the value from " + at(2));
}

TEST_F(BodyEdges, TheNextPassCannotSeeAnAssignment) {
  Value moved = x, chosen = x, nested = x, stolen = x, empty, one = x, other = second;  // NOLINT
  expect_next_pass_refused([&] { add(std::exchange(moved, moved + 1)); });
  expect_next_pass_refused([&] { add(chosen), chosen = second; });
  expect_next_pass_refused([&] { add(nested), never([&] { nested = second; }); });
  expect_next_pass_refused([&] { stolen = std::move(stolen) + 1; });
  expect_next_pass_refused([&] { add(one), std::swap(one, other); });
  expect_next_pass_refused([&] { empty = empty.empty() ? x : second; });
}

TEST_F(BodyEdges, AWhileLoopsConditionIsPartOfItsPass) {
  Value count = b.thread_id();
  EXPECT_REFUSED(b.while_loop([&] { return count < 4; }, [&] { count = count + 1; }), "every pass");
}

TEST_F(BodyEdges, ContainersAreCoveredThroughTheirValues) {
  std::vector<Value> element{x}, whole{x}, queue{x};  // NOLINT
  std::deque<Value> fifo{x};
  std::optional<Value> maybe = x;
  std::map<int, Value> map{{0, x}};
  expect_next_pass_refused([&] { element[0] = element[0] + 1; });
  expect_next_pass_refused([&] { whole = std::vector{whole[0] + 1}; });
  expect_next_pass_refused([&] { queue.push_back(queue[0] + 1), queue.erase(queue.begin()); });
  expect_next_pass_refused([&] { fifo.push_back(fifo[0] + 1), fifo.pop_front(); });
  expect_next_pass_refused([&] { maybe.emplace(*maybe + 1); });
  expect_next_pass_refused([&] { map[0] = map[0] + 1; });
}

TEST_F(BodyEdges, TilesAreCovered) {
  const SharedTile stages(b, "stages", {.element = f16, .shape = {32, 32}}, 2);
  const Mma mma(b, f16, {32, 32, 32});
  SharedTile stage = stages, front = stages, back = stages.stage(1);  // NOLINT
  Accumulator sums = mma.zeros();
  RegisterTile tile = mma.finish(sums);
  TensorParam tensor = b.tensor_param("t", {});
  expect_next_pass_refused([&] { stage = stage.stage(1); });
  expect_next_pass_refused([&] { std::swap(front, back); });
  expect_next_pass_refused([&] { tile = tile.with(tile.values * 2.0F); });
  expect_next_pass_refused([&] { tensor.data = tensor.data + tensor.strides[0]; });
  expect_next_pass_refused([&] { sums = mma.starting_from(mma.finish(sums)); });

  Accumulator cleared = mma.zeros();
  never([&] { cleared = mma.zeros(); });
  expect_read_refused([&] { (void)mma.finish(cleared); });
}

TEST_F(BodyEdges, SwapsOfAccumulatorsAndOfFragmentsAreSeen) {
  const SharedTile tiles(b, "tiles", {.element = f16, .shape = {32, 32}});
  const Mma mma(b, f16, {32, 32, 32});
  Accumulator even = mma.zeros();
  Accumulator odd = mma.zeros();
  Mma::Fragments current = mma.read(tiles, tiles);
  Mma::Fragments next;
  const auto step = [&] {
    mma.accumulate(even, current);
    std::swap(even, odd);
  };
  loop([&] { step(), step(); });
  never([&] { std::swap(even, odd); });
  expect_read_refused([&] { (void)mma.finish(even); });

  even = mma.zeros();
  odd = mma.zeros();
  expect_next_pass_refused(step);

  even = mma.zeros();
  expect_next_pass_refused([&] {
    next = mma.read(tiles, tiles);
    mma.accumulate(even, current);
    std::swap(current, next);
  });
}

TEST_F(BodyEdges, APipelinesBodyIsALoop) {
  const TileLoader loader(b, b.tensor_param("a", {.alignment = 16, .extent_multiple = 4}), {16, 16});
  Value p = x;
  const auto body = [&](const std::vector<SharedTile>&) { add(std::exchange(p, p + 1)); };
  EXPECT_REFUSED(Pipeline(b, {loader}, 2).run({0, 4}, {loader.row(0)}, body), "every pass");
}

TEST_F(BodyEdges, LaterCodeCannotSeeAnAssignment) {
  Value flag = b.constant(i32, 0), p = x, first, last = x, undone_elsewhere = x;  // NOLINT
  std::optional<Value> maybe;
  std::vector<Value> list;
  never([&] { flag = b.constant(i32, 1), p = second, first = x, maybe = x, list.push_back(x); });
  loop([&] { last = second; });
  b.when(b.thread_id() < 0, [&] { undone_elsewhere = second; }, [&] { undone_elsewhere = x; });
  expect_read_refused([&] { sum += flag; });
  expect_read_refused([&] { known_integer(flag); });
  for (const Value& value : {p, first, last, undone_elsewhere, *maybe, list[0]})
    expect_read_refused([&] { add(value); });
}

TEST_F(BodyEdges, TheOtherSideOfABranchIsLaterCode) {
  Value p = x;
  expect_read_refused([&] { b.when(b.thread_id() < 0, [&] { p = second; }, [&] { add(p); }); });
}

TEST_F(BodyEdges, ScratchValuesAreLegal) {
  Value scratch = x;
  add(scratch);
  std::vector<Value> list{x};
  for (int repeat = 0; repeat < 2; ++repeat) {
    b.for_range(0, 4, [&](const Value& i) {
      scratch = x;
      for (int half = 0; half < 2; ++half) scratch = scratch + (i + half) / 2;
      list.clear();
      list.push_back(scratch);
      add(list[0]);
    });
  }
  scratch = second;
  add(scratch);
  EXPECT_EQ(run(), 1 + 2 * 10 + 2);
}

TEST_F(BodyEdges, AValueThatIsPutBackHasNotChanged) {
  Value p = x;
  std::vector<Value> stack{x};
  loop([&] {
    const Value saved = std::exchange(p, p + 1);
    never([&] { p = std::exchange(p, x); });
    add(p);
    p = saved;
    stack.push_back(stack[0] + 2);
    add(stack.back());
    stack.pop_back();
  });
  add(p);
  add(stack[0]);
  EXPECT_EQ(run(), 4 * (2 + 3) + 1 + 1);
}

TEST_F(BodyEdges, AVarCarriesThePointer) {
  Var p = b.var(x);
  loop([&] { add(p), p += 1; });
  EXPECT_EQ(run(), 10);
}

}  // namespace
}  // namespace wavesmith::test
