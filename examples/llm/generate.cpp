// Generates from a batch of prompts. It reads each prompt's token ids from a line of its input, and writes a
// line "SEQUENCE TOKEN" for each new token. docs/llm.md describes it.
#include <chrono>
#include <iostream>
#include <sstream>

#include <CLI/CLI.hpp>

#include "model.hpp"

namespace llm {
namespace {

using Clock = std::chrono::steady_clock;
using Tokens = std::vector<int>;

struct Options {
  std::string model, bundles, device = "auto", logits, timing;
  Int tokens = 64, cache = 8192, chunk = 2048, ahead = 8, top_k = 0;
  int seed = 0;
  double temperature = 0, top_p = 1, min_p = 0;
  bool ignores_eos = false, shows_progress = false;
};

Json recipe_for(const Options& options) {
  const Json config = read_json(Path(options.model) / "config.json");
  Json recipe = read_json(Path(options.bundles) / "model.json");
  for (const auto& [key, compiled] : recipe.at("config").items()) {
    if (config.value(key, Json()) == compiled) continue;
    fail("the bundles are for another model: its \"{}\" is {}, and this one's is {}.\n  Run llm_compile.",
         key, compiled.dump(), config.value(key, Json()).dump());
  }
  return recipe;
}

std::vector<Tokens> read_prompts(Int vocabulary) {
  std::vector<Tokens> prompts;
  for (std::string line; std::getline(std::cin, line);) {
    Tokens& prompt = prompts.emplace_back();
    for (std::istringstream words(line); !(words >> std::ws).eof();) {
      if (int& id = prompt.emplace_back(); !(words >> id) || id < 0 || id >= vocabulary)
        fail("word {} of prompt {} is not a token id from 0 to {}.", prompt.size(), prompts.size(),
             vocabulary - 1);
    }
    if (prompt.empty()) fail("prompt {} is empty.", prompts.size());
  }
  if (prompts.empty()) fail("there is no prompt.\n  Give a line of token ids for each on standard input.");
  return prompts;
}

Tokens stop_tokens(const Path& model) {
  const Path file = model / "generation_config.json";
  const Json ids = read_json(exists(file) ? file : model / "config.json").value("eos_token_id", Json());
  return ids.is_number() ? Tokens{ids.get<int>()} : ids.is_array() ? ids.get<Tokens>() : Tokens();
}

// Gives each sequence the pages for its prompt and its answer, as a row of the page table.
Tokens assign_pages(const std::vector<Tokens>& prompts, const Options& options, const Json& recipe) {
  const Int page_size = recipe.at("page_size"), context = recipe.at("context");
  const auto pages_of = [&](const Tokens& prompt) {
    return (std::ssize(prompt) + options.tokens - 2) / page_size + 1;
  };
  const Tokens& longest = *std::ranges::max_element(prompts, {}, &Tokens::size);
  if (std::ssize(longest) + options.tokens > context)
    fail("{} tokens and {} new ones exceed the model's context of {}.", longest.size(), options.tokens,
         context);
  Tokens table(prompts.size() * pages_of(longest));
  int next_page = 0;
  for (Int row = 0; const Tokens& prompt : prompts) {
    for (Int page = 0; page < pages_of(prompt); ++page) table[row * pages_of(longest) + page] = next_page++;
    ++row;
  }
  if (next_page > (options.cache - 1) / page_size + 1) {
    fail("the KV cache holds {} tokens, and the prompts and their answers need {}.\n  Raise --cache.",
         options.cache, next_page * page_size);
  }
  return table;
}

// Puts all but the last token of each prompt into the KV cache. A chunk may span several prompts.
void prefill(const Device& device, Model& model, const std::vector<Tokens>& prompts, const Array& page_table,
             const Options& options) {
  for (Int sequence = 0, done = 0, chunk = 1; sequence < std::ssize(prompts); ++chunk) {
    const Int first = sequence;
    Tokens tokens, lengths, starts = {0};
    while (sequence < std::ssize(prompts) && std::ssize(tokens) < options.chunk) {
      const Tokens& prompt = prompts[sequence];
      const Int end = std::min(std::ssize(prompt) - 1, done + options.chunk - std::ssize(tokens));
      tokens.insert(tokens.end(), prompt.begin() + done, prompt.begin() + end);
      lengths.push_back(static_cast<int>(end));
      starts.push_back(static_cast<int>(tokens.size()));
      done = end + 1 == std::ssize(prompt) ? 0 : end;
      if (done == 0) ++sequence;
    }
    if (tokens.empty()) continue;
    const Batch batch = {device.upload(tokens), page_table.narrowed(0, first, std::ssize(lengths)),
                         device.upload(lengths), device.upload(starts)};
    model.prefill(batch, [&](Int layer) {
      if (options.shows_progress)
        std::cerr << fmt::format("Prefill: chunk {}, layer {} \r", chunk, layer + 1);
    });
    device.synchronize();
  }
}

void generate(const Options& options) {
  Json seconds;
  const auto note = [&, start = Clock::now()](const char* event) {
    seconds[event] = std::chrono::duration<double>(Clock::now() - start).count();
  };
  const Json recipe = recipe_for(options);
  const std::vector<Tokens> prompts = read_prompts(recipe.at("vocabulary"));
  const Tokens table = assign_pages(prompts, options, recipe);
  const Tokens stops = options.ignores_eos ? Tokens() : stop_tokens(options.model);
  const Int count = std::ssize(prompts), pages = (options.cache - 1) / recipe.at("page_size").get<Int>() + 1;
  const Device device(options.device.c_str());
  Model model(device, recipe, options.bundles, pages, std::max(options.chunk, count));
  model.load(Checkpoint(options.model));
  note("loaded");
  const Array page_table = device.upload(table).shaped({count, std::ssize(table) / count});
  prefill(device, model, prompts, page_table, options);
  note("prefilled");

  Tokens last, lengths, seeds;
  for (const Tokens& prompt : prompts) {
    last.push_back(prompt.back());
    lengths.push_back(static_cast<int>(prompt.size()));
    seeds.push_back(options.seed + static_cast<int>(seeds.size()));
  }
  const Batch batch = {device.upload(last), page_table, device.upload(lengths)};
  const Array first = device.upload(lengths), row_seeds = device.upload(seeds);
  const Array logits = device.allocate(WAVESMITH_F32, {count, recipe.at("vocabulary")});
  const Array history = device.allocate(WAVESMITH_I32, {options.tokens, count});
  // A step reads and advances its state on the device, so the host can queue several before it looks.
  const auto step = device.capture([&] {
    model.decode(batch, logits);
    const Argument tokens = "tokens"_is(batch.tokens);
    model.run("sample", "logits"_is(logits), tokens, "positions"_is(batch.kv_lengths), "seeds"_is(row_seeds),
              "temperature"_is(options.temperature), "top_k"_is(options.top_k), "top_p"_is(options.top_p),
              "min_p"_is(options.min_p), "seed"_is(Int{0}));
    model.run("advance", tokens, "kv_lengths"_is(batch.kv_lengths), "first"_is(first), "history"_is(history));
  });

  std::ofstream logits_file;
  if (!options.logits.empty()) logits_file.open(options.logits, std::ios::binary);
  std::set<Int> finished;
  Int done = 0;
  for (Int steps = 1; done < options.tokens && std::ssize(finished) < count; done += steps) {
    if (done > 0 && options.logits.empty()) steps = std::min(options.ahead, options.tokens - done);
    for (Int i = 0; i < steps; ++i) check(wavesmith_graph_launch(step.get(), device.queue()));
    for (Int index = 0; const int token : history.narrowed(0, done, steps).read<int>()) {
      const Int sequence = index++ % count;
      if (!finished.contains(sequence)) std::cout << sequence << ' ' << token << '\n';
      if (std::ranges::count(stops, token) > 0) finished.insert(sequence);
    }
    std::cout.flush();
    note(done == 0 ? "first_token" : "last_token");
    if (options.logits.empty()) continue;
    const std::vector<float> values = logits.read<float>();
    if (!logits_file.write(reinterpret_cast<const char*>(values.data()), std::ssize(values) * 4).flush())
      fail("cannot write {}.", options.logits);
  }
  const Json timing = {{"steps", done}, {"seconds", seconds}};
  if (!options.timing.empty() && !(std::ofstream(options.timing) << timing << '\n').flush())
    fail("cannot write {}.", options.timing);
}

}  // namespace
}  // namespace llm

int main(int argc, char** argv) try {
  llm::Options options;
  CLI::App app("Generates tokens from prompts, which are lines of token ids on the standard input.");
  app.option_defaults()->always_capture_default()->take_last();
  const CLI::Range count(1, 1 << 24);
  app.add_option("model", options.model, "A Hugging Face model folder")->required();
  app.add_option("bundles", options.bundles, "The folder that llm_compile wrote for it")->required();
  app.add_option("--device", options.device, "Such as cuda:1 or hip");
  app.add_option("--tokens", options.tokens, "The most new tokens for each prompt")->check(count);
  app.add_option("--cache", options.cache, "The tokens that the KV cache holds")->check(count);
  app.add_option("--chunk", options.chunk, "Tokens in one pass of prefill")->check(CLI::Range(1, 32768));
  app.add_option("--ahead", options.ahead, "Decode steps to queue before reading tokens")->check(count);
  app.add_option("--temperature", options.temperature, "0 is greedy");
  app.add_option("--top-k", options.top_k, "0 keeps every token");
  app.add_option("--top-p", options.top_p, "1 keeps every token");
  app.add_option("--min-p", options.min_p, "0 keeps every token");
  app.add_option("--seed", options.seed, "Of the first prompt; the others count up")
      ->check(CLI::Range(0, 1 << 30));
  app.add_flag("--ignore-eos", options.ignores_eos, "Go on after an end-of-sequence token");
  app.add_flag("--progress", options.shows_progress, "Report each layer of prefill");
  app.add_option("--logits", options.logits, "A file for the logits, as f32 [steps, prompts, vocabulary]");
  app.add_option("--timing", options.timing, "A file for the time at which each stage ended, as JSON");
  CLI11_PARSE(app, argc, argv);
  llm::generate(options);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
