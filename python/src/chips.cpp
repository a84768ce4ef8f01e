// Single instructions: the submodules `amd` and `hopper`.

#include "recording.hpp"
#include "wavesmith/builder/amd.hpp"
#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/builder/tma_add.hpp"
#include "wavesmith/builder/tma_im2col.hpp"
#include "wavesmith/tile/pinned_mma.hpp"

namespace wavesmith::python {
namespace {

void bind_amd_memory(nb::module_& m) {
  using namespace amd;
  nb::class_<BufferResource>(m, "BufferResource",
                             "A raw buffer. Loads past `bytes` give zero, and stores there are dropped.")
      .def(
          "__init__",
          [](BufferResource* self, const Operand& base, const Operand& bytes) {
            new (self) BufferResource{value_of(base), bytes};
          },
          "base"_a, "bytes"_a)
      .def_ro("base", &BufferResource::base);
  nb::class_<CachePolicy>(m, "CachePolicy")
      .def(nb::init<bool, bool, bool>(), nb::kw_only(), "sc0"_a = false, "sc1"_a = false,
           "non_temporal"_a = false)
      .def_ro("sc0", &CachePolicy::sc0)
      .def_ro("sc1", &CachePolicy::sc1)
      .def_ro("non_temporal", &CachePolicy::non_temporal);
  m.attr("out_of_range") = out_of_range;

  const auto cache = "cache"_a = CachePolicy();
  m.def("buffer_load", &buffer_load, "buffer"_a, "byte_offset"_a, "length"_a = 1, cache);
  m.def("buffer_store", &buffer_store, "buffer"_a, "byte_offset"_a, "value"_a, cache);
  m.def("buffer_load_to_lds", &buffer_load_to_lds, "wave_base"_a, "buffer"_a, "byte_offset"_a, "bytes"_a,
        cache);
  m.def("global_load_to_lds", &global_load_to_lds, "wave_base"_a, "global_from"_a, "bytes"_a, cache);
  m.def("zero_bytes", located(&zero_bytes), "b"_a, "element"_a);
  m.def("wait_lds_copies", located(&wait_lds_copies), "b"_a, "in_flight"_a);
  m.def("read_transposed", &read_transposed, "shared_pointer"_a);
}

void bind_amd_products(nb::module_& m) {
  using namespace amd;
  nb::enum_<MxFormat>(m, "MxFormat")
      .value("e4m3", MxFormat::e4m3)
      .value("e5m2", MxFormat::e5m2)
      .value("e2m3", MxFormat::e2m3)
      .value("e3m2", MxFormat::e3m2)
      .value("e2m1", MxFormat::e2m1);
  const ScaledMmaForm usual;
  nb::class_<ScaledMmaForm>(m, "ScaledMmaForm")
      .def(nb::init<int, MxFormat, MxFormat, int, int>(), "size"_a = usual.size, "a"_a = usual.a,
           "b"_a = usual.b, "a_scale_byte"_a = usual.a_scale_byte, "b_scale_byte"_a = usual.b_scale_byte)
      .def_ro("size", &ScaledMmaForm::size)
      .def_ro("a", &ScaledMmaForm::a)
      .def_ro("b", &ScaledMmaForm::b)
      .def_ro("a_scale_byte", &ScaledMmaForm::a_scale_byte)
      .def_ro("b_scale_byte", &ScaledMmaForm::b_scale_byte);
  constexpr int unit_scales = 0x7F7F7F7F;
  m.def("scaled_mma", &scaled_mma, "form"_a, "a"_a, "b"_a, "sums"_a, "a_scale"_a = unit_scales,
        "b_scale"_a = unit_scales);

  nb::class_<PinnedStep>(m, "PinnedStep")
      .def(
          "__init__",
          [](PinnedStep* self, const Operand& a, const Operand& b, int sums,
             const std::optional<Operand>& a_scale, const std::optional<Operand>& b_scale) {
            new (self) PinnedStep{value_of(a), value_of(b), sums, value_of(a_scale), value_of(b_scale)};
          },
          "a"_a, "b"_a, "sums"_a = 0, "a_scale"_a = nb::none(), "b_scale"_a = nb::none());
  m.def(
      "pinned_mma",
      [](const Builder& b, const std::vector<Operand>& sums, const std::vector<PinnedStep>& steps,
         ScaledMmaForm form, int gap, std::optional<int> wait_before, std::optional<int> wait_after,
         bool unchecked) {
        return pinned_mma(b, values_of(sums), steps, {form, gap, wait_before, wait_after, unchecked},
                          python_line());
      },
      "b"_a, "sums"_a, "steps"_a, nb::kw_only(), "form"_a = usual, "gap"_a = 0, "wait_before"_a = nb::none(),
      "wait_after"_a = nb::none(), "unchecked"_a = false);
}

void bind_amd_scheduling(nb::module_& m) {
  using namespace amd;
  nb::enum_<Instructions>(m, "Instructions", nb::is_flag())
      .value("none", Instructions::none)
      .value("vector", Instructions::vector)
      .value("scalar", Instructions::scalar)
      .value("matrix", Instructions::matrix)
      .value("memory_read", Instructions::memory_read)
      .value("memory_write", Instructions::memory_write)
      .value("lds_read", Instructions::lds_read)
      .value("lds_write", Instructions::lds_write)
      .value("transcendental", Instructions::transcendental);
  m.def("schedule_barrier", located(&schedule_barrier), "b"_a, "may_cross"_a = Instructions::none);
  m.def("schedule_group", located(&schedule_group), "b"_a, "kinds"_a, "count"_a);
  m.def("set_priority", located(&set_priority), "b"_a, "priority"_a);
}

void bind_hopper_barriers(nb::module_& m) {
  using namespace hopper;
  m.def("cluster_rank", located(&cluster_rank), "b"_a);
  m.def("map_to_rank", &map_to_rank, "shared_pointer"_a, "rank"_a);
  m.def("cluster_barrier", located(&cluster_barrier), "b"_a);
  m.def("named_barrier", &named_barrier, "b"_a, "id"_a, "threads"_a);
  m.def("named_barrier_arrive", &named_barrier_arrive, "b"_a, "id"_a, "threads"_a);
  m.def("set_registers", located(&set_registers), "b"_a, "count"_a);
  m.def("wait_for_previous_kernel", located(&wait_for_previous_kernel), "b"_a);
  m.def("let_next_kernel_start", located(&let_next_kernel_start), "b"_a);
  m.def("mbarrier_init", &mbarrier_init, "barrier"_a, "arrivals"_a);
  m.def("fence_mbarrier_init", located(&fence_mbarrier_init), "b"_a);
  m.def("mbarrier_arrive", &mbarrier_arrive, "barrier"_a, "expected_bytes"_a = 0);
  m.def("mbarrier_wait", &mbarrier_wait, "barrier"_a, "parity"_a);
}

void bind_hopper_copies(nb::module_& m) {
  using namespace hopper;
  m.def("copy_async", &copy_async, "shared_to"_a, "global_from"_a, "bytes"_a, "valid"_a = true,
        "evict_first"_a = false);
  m.def("copy_commit", located(&copy_commit), "b"_a);
  m.def("mbarrier_await_copies", &mbarrier_await_copies, "barrier"_a);
  m.def("copy_wait", located(&copy_wait), "b"_a, "groups_in_flight"_a);

  nb::class_<TensorMap>(m, "TensorMap").def_ro("axes", &TensorMap::axes);
  m.def("tensor_map", located(&tensor_map), "tensor"_a, "box"_a, "swizzle_bytes"_a = 0);
  m.def("tma_prefetch_map", located(&tma_prefetch_map), "map"_a);
  m.def("tma_load", &tma_load, "shared_to"_a, "map"_a, "coordinates"_a, "barrier"_a, "multicast"_a = 0,
        "evict_first"_a = false);
  nb::class_<Im2colAxis>(m, "Im2colAxis")
      .def(nb::init<int, int, int>(), "lower"_a = 0, "upper"_a = 0, "stride"_a = 1)
      .def_ro("lower", &Im2colAxis::lower)
      .def_ro("upper", &Im2colAxis::upper)
      .def_ro("stride", &Im2colAxis::stride);
  m.def("im2col_map", located(&im2col_map), "tensor"_a, "pixels"_a, "channels"_a, "spatial"_a,
        "swizzle_bytes"_a = 0);
  m.def("tma_load_im2col", &tma_load_im2col, "shared_to"_a, "map"_a, "coordinates"_a, "offsets"_a,
        "barrier"_a, "multicast"_a = 0, "evict_first"_a = false);
  m.def("tma_store", &tma_store, "shared_from"_a, "map"_a, "coordinates"_a);
  m.def("tma_add", &tma_add, "shared_from"_a, "map"_a, "coordinates"_a);
  m.def("tma_store_commit", located(&tma_store_commit), "b"_a);
  m.def("tma_store_wait", located(&tma_store_wait), "b"_a, "groups_in_flight"_a);
  m.def("fence_async_proxy", located(&fence_async_proxy), "b"_a);
  m.def("load_matrices", &load_matrices, "row"_a, "count"_a, "transposed"_a = false);
  m.def("store_matrices", &store_matrices, "row"_a, "fragments"_a, "transposed"_a = false);
}

void bind_wgmma(nb::module_& m) {
  using namespace hopper;
  const MatrixDescriptor usual;
  m.def(
      "matrix_descriptor",
      [](const Operand& start, int swizzle_bytes, int leading_bytes, int stride_bytes) {
        return matrix_descriptor(start, {swizzle_bytes, leading_bytes, stride_bytes});
      },
      "shared_start"_a, nb::kw_only(), "swizzle_bytes"_a = usual.swizzle_bytes,
      "leading_bytes"_a = usual.leading_bytes, "stride_bytes"_a = usual.stride_bytes);
  m.def(
      "wgmma_fence",
      [](const Builder& b, const std::vector<Operand>& registers) {
        return wgmma_fence(b, values_of(registers), python_line());
      },
      "b"_a, "registers"_a, "Use the values that it returns.");
  m.def(
      "wgmma",
      [](const Operand& sums, const Operand& a, const Operand& b, Scalar input, bool a_transposed,
         bool b_transposed, bool overwrites,
         bool tf32) { return wgmma(sums, a, b, {input, a_transposed, b_transposed, overwrites, tf32}); },
      "sums"_a, "a"_a, "b_descriptor"_a, nb::kw_only(), "input"_a = WgmmaForm().input,
      "a_transposed"_a = false, "b_transposed"_a = false, "overwrites"_a = false, "tf32"_a = false);
  m.def("wgmma_commit", located(&wgmma_commit), "b"_a);
  m.def(
      "wgmma_wait",
      [](const Builder& b, int groups_in_flight, const std::vector<Operand>& sums) {
        return wgmma_wait(b, groups_in_flight, values_of(sums), python_line());
      },
      "b"_a, "groups_in_flight"_a, "sums"_a = nb::tuple());
}

}  // namespace

void bind_chips(nb::module_& m) {
  nb::module_ amd = m.def_submodule("amd");
  bind_amd_memory(amd);
  bind_amd_products(amd);
  bind_amd_scheduling(amd);
  nb::module_ hopper = m.def_submodule("hopper");
  bind_hopper_barriers(hopper);
  bind_hopper_copies(hopper);
  bind_wgmma(hopper);
}

}  // namespace wavesmith::python
