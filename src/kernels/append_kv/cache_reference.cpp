#include "kernels/append_kv/cache_reference.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "kernels/append_kv/destination.hpp"
#include "wavesmith/support/conversion.hpp"

namespace wavesmith::kernels {
namespace {

std::int64_t sequences_of(const Call& call) {
  return call.has("page_table") ? call.tensor("page_table").extents[0] : 0;
}

std::vector<double> shuffled_numbers(std::int64_t count, std::mt19937_64& random) {
  std::vector<double> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::ranges::shuffle(numbers, random);
  return numbers;
}

}  // namespace

std::vector<TokenPlace> token_places(const Call& call, const Comparison& comparison) {
  const std::int64_t tokens = call.axis("tokens"), pages = call.axis("pages"),
                     page_size = call.axis("page_size");
  const auto read = [&](const char* name, auto... index) {
    return static_cast<std::int64_t>(std::clamp(comparison.input(name)(index...), -0x1p62, 0x1p62));
  };
  std::vector<TokenPlace> places(tokens);
  for (std::int64_t sequence = 0; sequence < sequences_of(call); ++sequence) {
    const std::int64_t start = has_query_starts(call) ? read("q_starts", sequence) : sequence;
    const std::int64_t end = has_query_starts(call) ? read("q_starts", sequence + 1) : sequence + 1;
    const std::int64_t length = read("kv_lengths", sequence);
    if (start < 0 || end > tokens || length < end - start || length > call.axis("max_pages") * page_size)
      continue;
    for (std::int64_t token = start; token < end; ++token) {
      const std::int64_t index = length - (end - token),
                         page = read("page_table", sequence, index / page_size);
      places[token] = {page * page_size + index % page_size, static_cast<double>(index)};
    }
  }
  for (std::int64_t token = 0; token < tokens; ++token) {
    if (call.has("slots")) places[token].slot = read("slots", token);
    if (places[token].slot >= pages * page_size) places[token].slot = -1;
    if (call.has("positions")) places[token].position = comparison.input("positions")(token);
  }
  return places;
}

// The new rows are chosen apart from the old, since they may be few among very many.
void compare_pages(
    const Call& call, Comparison& comparison, const std::string& name, const std::vector<TokenPlace>& places,
    double cost,
    const std::function<std::vector<Expected>(std::int64_t token, std::int64_t head)>& new_head) {
  const std::string pages = name + "_pages";
  const std::int64_t page_size = call.axis("page_size"), heads = call.axis("kv_heads");
  const std::int64_t width = comparison.input(pages).extents.back();
  const double scale = call.number(name + "_scale");
  const Scalar element = call.dtype(pages);
  const double largest = largest_value(element);
  const auto written = comparison.choose({std::ssize(places), heads}, cost);
  for (const std::int64_t token : written[0]) {
    const std::int64_t slot = places[token].slot;
    if (slot < 0) continue;
    for (const std::int64_t head : written[1]) {
      const std::vector<Expected> row = new_head(token, head);
      for (std::int64_t i = 0; i < width; ++i) {
        long double value = row[i].value / scale;
        if (is_fp8(element) && std::abs(value) > largest)
          value = decode(element, encode(element, static_cast<double>(value)));
        comparison.expect(pages, {slot / page_size, head, slot % page_size, i},
                          {value, row[i].error / scale + 0x1p-22 * std::abs(value)});
      }
    }
  }
  std::set<std::int64_t> new_slots;
  for (const TokenPlace& place : places) new_slots.insert(place.slot);
  const auto kept =
      comparison.choose({call.axis("pages") * page_size, heads}, 400.0 * static_cast<double>(width));
  for (const std::int64_t slot : kept[0]) {
    if (new_slots.contains(slot)) continue;
    for (const std::int64_t head : kept[1]) {
      const std::vector<double> row = comparison.input(pages).row({slot / page_size, head, slot % page_size});
      for (std::int64_t i = 0; i < width; ++i)
        comparison.expect(pages, {slot / page_size, head, slot % page_size, i}, {row[i]});
    }
  }
}

// Each sequence owns as many pages as the others. Their counts of new tokens are uneven, and some are 0.
std::optional<std::vector<double>> generate_batch(const Call& call, std::string_view input,
                                                  std::mt19937_64& random) {
  const std::int64_t tokens = call.axis("tokens"), batch = sequences_of(call),
                     max_pages = call.axis("max_pages");
  const std::int64_t owned = std::min(max_pages, call.axis("pages") / std::max<std::int64_t>(batch, 1));
  const std::int64_t capacity = owned * call.axis("page_size");
  const auto start_of = [&](std::int64_t sequence) {
    if (!has_query_starts(call)) return sequence;
    return tokens * (sequence % 4 == 1 && sequence < batch ? sequence + 1 : sequence) /
           std::max<std::int64_t>(batch, 1);
  };
  std::vector<double> values;
  if (input == "q_starts") {
    for (std::int64_t i = 0; i <= batch; ++i) values.push_back(static_cast<double>(start_of(i)));
  } else if (input == "kv_lengths") {
    for (std::int64_t i = 0; i < batch; ++i) {
      const std::int64_t count = start_of(i + 1) - start_of(i);
      values.push_back(count > capacity ? 0 : static_cast<double>(count + random() % (capacity - count + 1)));
    }
  } else if (input == "page_table") {
    const std::vector<double> pages = shuffled_numbers(call.axis("pages"), random);
    values.assign(batch * max_pages, -1);
    for (std::int64_t i = 0; i < batch * owned; ++i) values[i / owned * max_pages + i % owned] = pages[i];
  } else if (input == "slots") {
    values = shuffled_numbers(call.axis("pages") * call.axis("page_size"), random);
    values.resize(tokens, -1);
  } else if (input == "positions") {
    for (std::int64_t i = 0; i < tokens; ++i) values.push_back(static_cast<double>(random() % (1 << 20)));
  } else {
    return std::nullopt;
  }
  return values;
}

}  // namespace wavesmith::kernels
