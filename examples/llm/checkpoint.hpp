// A Hugging Face checkpoint's safetensors files, mapped into memory.
#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <span>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "device.hpp"
#include "files.hpp"

namespace llm {

class Checkpoint {
 public:
  explicit Checkpoint(const Path& folder) {
    const Path index = folder / "model.safetensors.index.json";
    const Json shards =
        exists(index) ? read_json(index).at("weight_map") : Json::array({"model.safetensors"});
    for (const std::string file : std::set(shards.begin(), shards.end())) map(folder / file);
  }

  // Joins tensors, such as Q's, K's and V's, into `to`: one after another, or for AWQ and GPTQ side by side.
  void copy(const std::string& prefix, const Json& joined, const Array& to) const {
    const Int rows = joined.at("side_by_side") ? to.view.extents[0] : 1, size = joined.at("element_bytes");
    std::vector<char> wide(rows > 1 ? rows * to.view.strides[0] * size : 0);
    Int first = 0;
    for (const Json& part : joined.at("parts")) {
      const Int length = product(part.at("shape")) / rows;
      const char* from = find(prefix + std::string(part.at("name")), part, rows * length * size);
      if (rows == 1) check(wavesmith_buffer_write(to.part(first, length).get(), from, length * size));
      for (Int row = 0; rows > 1 && row < rows; ++row)
        std::memcpy(&wide[(row * to.view.strides[0] + first) * size], from + row * length * size,
                    length * size);
      first += length;
    }
    if (rows > 1) check(wavesmith_buffer_write(to.buffer.get(), wide.data(), wide.size()));
  }

  // Whether lm_head differs from the embedding. transformers then uses it, whatever config.json says.
  [[nodiscard]] bool has_own_head() const {
    const auto head = tensors_.find("lm_head.weight"), table = tensors_.find("model.embed_tokens.weight");
    return head != tensors_.end() && table != tensors_.end() &&
           !std::ranges::equal(head->second.second, table->second.second);
  }

 private:
  [[nodiscard]] const char* find(const std::string& name, const Json& wanted, Int bytes) const {
    if (!tensors_.contains(name)) fail("the checkpoint has no tensor \"{}\".", name);
    const auto& [entry, data] = tensors_.at(name);
    for (const char* key : {"dtype", "shape"}) {
      const std::string found = entry.at(key).dump(), needed = wanted.at(key).dump();
      if (found != needed) fail("{} has the {} {}, and config.json calls for {}.", name, key, found, needed);
    }
    if (std::ssize(data) != bytes) fail("{} has {} bytes, and its shape takes {}.", name, data.size(), bytes);
    return data.data();
  }

  void map(const Path& path) {
    const std::size_t size = file_size(path);
    const auto require_bytes = [&](std::uint64_t first, std::uint64_t count, std::string_view what) {
      if (first <= size && count <= size - first) return;
      fail("{} is truncated: {} ends beyond its {} bytes.\n  Download it again.", path.string(), what, size);
    };
    require_bytes(0, 8, "its header");
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    void* memory = file < 0 ? MAP_FAILED : mmap(nullptr, size, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);
    if (memory == MAP_FAILED) fail("cannot map {}: {}.", path.string(), std::strerror(errno));
    close(file);
    mappings_.emplace_back(memory, [size](void* mapped) { munmap(mapped, size); });

    const char* start = static_cast<const char*>(memory);
    std::uint64_t header_bytes = 0;
    std::memcpy(&header_bytes, start, 8);
    require_bytes(8, header_bytes, "its header");
    const char* data = start + 8 + header_bytes;
    const Json header = Json::parse(start + 8, data, nullptr, false);
    if (!header.is_object()) fail("{} does not start with the header of safetensors.", path.string());
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const auto [first, end] = entry.at("data_offsets").get<std::array<std::uint64_t, 2>>();
      require_bytes(data - start, std::max(first, end), name);
      tensors_[name] = {entry, {data + first, end - std::min(first, end)}};
    }
  }

  std::vector<std::shared_ptr<void>> mappings_;
  std::map<std::string, std::pair<Json, std::span<const char>>> tensors_;
};

}  // namespace llm
