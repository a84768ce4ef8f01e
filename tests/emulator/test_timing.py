"""The timing model, on loops whose cycles follow from one rule each. docs/timing.md gives the sources."""

import json
import subprocess

import numpy as np
import pytest
from code_objects import PROGRAM, Launch, clang

KERNEL = """
.text
.globl k
.p2align 8
.type k,@function
k:
  s_mov_b32 s10, s2
  s_load_dwordx2 s[0:1], s[0:1], 0
  s_waitcnt lgkmcnt(0)
  s_mov_b32 s2, -1
  s_mov_b32 s3, 0x27000
  s_mov_b32 s8, 0
  s_mov_b32 s9, {passes}
  s_mov_b32 m0, 0
  v_and_b32 v1, 63, v0
  v_lshlrev_b32 v2, 4, v0
  {setup}
loop:
  {body}
  s_sub_u32 s9, s9, 1
  s_cmp_lg_u32 s9, 0
  s_cbranch_scc1 loop
  s_endpgm
.rodata
.p2align 6
.amdhsa_kernel k
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_next_free_vgpr {registers}
  .amdhsa_next_free_sgpr 16
  .amdhsa_accum_offset 64
.end_amdhsa_kernel
.amdgpu_metadata
---
amdhsa.version: [1, 2]
amdhsa.kernels:
  - {{.name: k, .symbol: k.kd, .kernarg_segment_size: 8, .kernarg_segment_align: 8, .wavefront_size: 64,
     .group_segment_fixed_size: 0, .private_segment_fixed_size: 0, .sgpr_count: 16, .vgpr_count: {registers},
     .max_flat_workgroup_size: 1024,
     .args: [{{.offset: 0, .size: 8, .value_kind: global_buffer, .address_space: global}}]}}
...
.end_amdgpu_metadata
"""
MFMA = "v_mfma_f32_32x32x16_f16 v[16:31], v[8:11], v[12:15], v[16:31];"
ADD = "v_add_f32 v4, v5, v6;"
EXP = "v_exp_f32 v4, v5;"
LOAD = "buffer_load_dwordx4 v[4:7], v2, s[0:3], s8 offen;"
COPIES = 64  # Of a pattern in one pass, so that the loop's own instructions hardly count.


def assemble(body, setup="", chip="gfx950", passes=12, registers=64):
    """v0 is the thread, v1 the lane, and v2 16 times the thread. s[0:3] is a buffer, s8 is 0, s9 counts the
    passes down, and s10 is the block. Semicolons part lines."""
    source = KERNEL.format(body=body, setup=setup, passes=passes, registers=registers)
    return clang(source.replace(";", "\n"), chip, "-xassembler")


def wavesmith(*words, cwd=None):
    return subprocess.run([PROGRAM, *map(str, words)], cwd=cwd, capture_output=True, text=True, check=False)


@pytest.fixture
def estimate(tmp_path):
    def run(body, *options, waves=1, blocks=1, shared=65536, argument="zeros:4000000000", **source):
        (tmp_path / "k.hsaco").write_bytes(assemble(body, **source))
        sizes = ["--grid", blocks, "--block", 64 * waves, "--shared", shared, "--arg", argument]
        done = wavesmith(
            "run", "k.hsaco", "--kernel", "k", *sizes, "--timing", "--json", *options, cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
        [launch] = json.loads(done.stdout)["estimate"]["launches"]
        return launch

    return run


@pytest.mark.parametrize(
    ("pattern", "cycles"),
    [
        (MFMA, 32),
        (MFMA + 6 * ADD, 32),
        (MFMA + 7 * ADD, 36),
        (MFMA + 3 * EXP, 32),
        (MFMA + 4 * EXP, 40),
        (MFMA + "v_pk_add_f32 v[4:5], v[4:5], v[6:7];", 36),
        (MFMA + "s_nop 9;", 44),
        ("v_mfma_f32_16x16x128_f8f6f4 v[16:19], v[32:39], v[40:47], v[16:19];", 32),
        ("v_mfma_f32_16x16x128_f8f6f4 v[16:19], v[32:35], v[40:43], v[16:19] cbsz:4 blgp:4;", 16),
    ],
)
def test_what_fits_in_an_mfmas_shadow(estimate, pattern, cycles):
    assert estimate(COPIES * pattern)["loop"]["cycles"] / COPIES == pytest.approx(cycles, abs=0.5)


def test_two_waves_of_a_simd_share_its_vector_port_but_not_their_slots(estimate):
    assert estimate(COPIES * ADD, waves=8)["demand"]["cycles_by_latency"][0][1] > 12 * COPIES * 8
    mixed = estimate(COPIES * (ADD + "s_mov_b32 s11, 0;"), waves=8)
    assert mixed["loop"]["cycles"] / COPIES == pytest.approx(8, abs=0.5)


@pytest.mark.parametrize(
    ("lane_stride", "offset", "alone", "together"),
    [(16, 0, 8, 16), (32, 0, 8, 32), (64, 0, 16, 64), (128, 0, 32, 128), (16, 8, 64, 256)],
)
def test_lds_reads_take_the_cycles_that_amd_measured(estimate, lane_stride, offset, alone, together):
    """With no conflicts; 2, 4 and 8-way ones; and a misaligned address. One wave reads, and then four."""
    setup = f"v_mul_u32_u24 v3, {lane_stride}, v1"
    for waves, cycles in ((1, alone), (4, together)):
        loop = estimate(COPIES * f"ds_read_b128 v[4:7], v3 offset:{offset};", setup=setup, waves=waves)[
            "loop"
        ]
        assert loop["cycles"] / COPIES == pytest.approx(cycles, rel=0.05)
        assert loop["instructions"]["lds_read"] == COPIES


def test_a_wait_exposes_a_latency_which_an_option_scales(estimate):
    body = "ds_read_b32 v4, v2; s_waitcnt lgkmcnt(0);" + MFMA
    usual, doubled = estimate(body), estimate(body, "--timing-scale", "lds_latency=2")
    assert doubled["loop"]["cycles"] - usual["loop"]["cycles"] == 52
    stall = usual["stalls"][0]
    assert (stall["cause"], stall["instruction"].split(": ")[1]) == ("lgkmcnt wait", "s_waitcnt lgkmcnt(0)")


def test_a_barrier_holds_a_wave_until_the_slowest_arrives(estimate):
    # The first wave skips the MFMAs.
    body = f"s_cmp_eq_u32 s11, 0; s_cbranch_scc1 done; {16 * MFMA} done:;"
    free, held = (
        estimate(body + end, setup="v_readfirstlane_b32 s11, v0", waves=2)["loop"]
        for end in ("", "s_barrier")
    )
    assert free["cycles"] < 64
    assert held["cycles"] == pytest.approx(16 * 32, rel=0.06)


def test_idle_shares_and_the_matrix_share_make_a_whole(estimate):
    launch = estimate(8 * MFMA + LOAD + "s_add_u32 s8, s8, 4096; s_waitcnt vmcnt(0); s_barrier", waves=4)
    assert launch["causes"][0]["cause"] == "vmcnt wait"
    idle = sum(cause["idle_share"] for cause in launch["causes"])
    assert idle + launch["loop"]["matrix_share"] == pytest.approx(1, abs=0.02)


def test_l1_goes_by_lines(estimate):
    def streamed(row_bytes, advance):
        lanes = row_bytes // 16
        setup = f"v_and_b32 v3, {lanes - 1}, v0; v_lshrrev_b32 v2, {lanes.bit_length() - 1}, v0;"
        setup += "v_lshlrev_b32 v2, 7, v2; v_lshl_add_u32 v2, v3, 4, v2"
        return estimate(COPIES * f"{LOAD} s_add_u32 s8, s8, {advance};", setup=setup, waves=4)

    whole, half, cached = streamed(128, 8192), streamed(64, 8192), streamed(128, 0)
    assert whole["demand"]["l2_bytes"] == 12 * COPIES * 4096
    assert half["demand"]["l2_bytes"] == 2 * whole["demand"]["l2_bytes"]
    assert half["loop"]["cycles"] == pytest.approx(2 * whole["loop"]["cycles"], rel=0.1)
    assert cached["demand"]["l2_bytes"] == 4096
    assert cached["loop"]["cycles"] == pytest.approx(4 * COPIES * 16, rel=0.02)


def test_blocks_of_a_chiplet_share_lines_in_l2(estimate):
    body = 8 * f"{LOAD} s_add_u32 s8, s8, 4096;"
    own = estimate(body, setup="s_lshl_b32 s8, s10, 20", waves=4, blocks=256)
    shared = estimate(body, waves=4, blocks=256)
    assert own["demand"]["fabric_bytes"] == own["demand"]["l2_bytes"] == 32 * shared["demand"]["fabric_bytes"]
    assert own["microseconds"] > 1.5 * shared["microseconds"]
    slower = estimate(
        body, "--timing-scale", "memory_bandwidth=0.5", setup="s_lshl_b32 s8, s10, 20", waves=4, blocks=256
    )
    assert slower["microseconds"] > 1.5 * own["microseconds"]


def test_the_clock_falls_when_the_whole_chip_multiplies(estimate):
    one, full, more = (
        estimate(COPIES * MFMA, waves=4, blocks=blocks, passes=100) for blocks in (1, 256, 257)
    )
    assert one["megahertz"] == 2400
    assert 1400 < full["megahertz"] < 2300
    assert more["microseconds"] > 1.3 * full["microseconds"]


@pytest.mark.parametrize(("registers", "shared", "resident"), [(64, 0, 8), (168, 0, 3), (64, 65536, 2)])
def test_registers_and_lds_limit_the_blocks_of_a_cu(estimate, registers, shared, resident):
    launch = estimate(MFMA, waves=4, blocks=4096, registers=registers, shared=shared)
    assert launch["demand"]["resident"] == resident


def test_uneven_blocks_are_sampled(estimate):
    launch = estimate(COPIES * MFMA, setup="s_lshr_b32 s9, s10, 6; s_add_u32 s9, s9, 1", blocks=2048)
    mean_passes = launch["demand"]["blocks"] * launch["demand"]["matrix_cycles"] / (2048 * COPIES * 32)
    assert mean_passes == pytest.approx(16.5, rel=0.1)
    assert "differ" in launch["warnings"][0]


def test_loaded_lengths_steer_the_trace_and_nothing_is_written(estimate, tmp_path):
    np.save(tmp_path / "n.npy", np.full(1024, 37, np.int32))
    setup = """buffer_load_dword v4, v2, s[0:3], 0 offen; s_waitcnt vmcnt(0); ds_write_b32 v2, v4
        ds_read_b32 v5, v2; s_waitcnt lgkmcnt(0); v_readfirstlane_b32 s9, v5"""
    body = "buffer_store_dword v1, v2, s[0:3], 0 offen"
    assert estimate(body, setup=setup, argument="inout:n.npy")["loop"]["passes"] == 37
    assert (np.load(tmp_path / "n.npy") == 37).all()
    estimate(body, "--timing-computes", setup=setup, argument="inout:n.npy")
    assert np.load(tmp_path / "n.npy")[4] == 1


def test_a_float_that_is_not_computed_counts_as_an_ordinary_one(estimate):
    above_zero = "v_cmp_lt_f32 vcc, 0, v16"
    far_above_a_huge_negative = "v_mov_b32 v4, -1e30; v_sub_f32 v5, v16, v4; v_cmp_lt_f32 vcc, 4.0, v5"
    for holds in (above_zero, far_above_a_huge_negative):
        setup = f"{MFMA} s_nop 15; {holds}; s_cmp_eq_u64 vcc, 0; s_cselect_b32 s9, 99, s9"
        assert estimate(MFMA, setup=setup)["loop"]["passes"] == 12


def test_a_traced_block_takes_only_its_part_of_a_work_queue(estimate):
    body = """s_mov_b64 exec, 1; v_mov_b32 v4, 1; buffer_atomic_add v4, v2, s[0:3], 0 offen sc0
        s_waitcnt vmcnt(0); v_readfirstlane_b32 s11, v4; s_cmp_lt_u32 s11, 2560; s_cselect_b32 s9, 2, 1"""
    assert estimate(body, blocks=256, argument="zeros:1024")["loop"]["passes"] == 11


def test_the_last_block_to_arrive_ends_the_launch(estimate):
    setup = """s_mov_b64 exec, 1; v_mov_b32 v4, 1; buffer_atomic_add v4, v2, s[0:3], 0 offen sc0
        s_waitcnt vmcnt(0); v_readfirstlane_b32 s11, v4; s_cmp_eq_u32 s11, 3; s_cselect_b32 s9, 50, 2"""
    launch = estimate(COPIES * MFMA, setup=setup, blocks=4, argument="zeros:1024")
    assert launch["demand"]["cycles_by_latency"][0][1] == pytest.approx(50 * COPIES * 32, rel=0.05)


def test_a_wait_for_another_block_ends_with_a_warning(estimate):
    setup = """spin: s_load_dword s11, s[0:1], 0 glc; s_waitcnt lgkmcnt(0)
        s_cmp_eq_u32 s11, 0; s_cbranch_scc1 spin"""
    launch = estimate(COPIES * MFMA, setup=setup, argument="zeros:4")
    assert launch["loop"]["passes"] == 12
    assert "spins" in launch["warnings"][0]


def test_the_timeline_has_every_mfma(estimate, tmp_path):
    estimate(3 * MFMA + "s_barrier", "--timeline", "t.json", waves=4)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    slices = [event for event in events if event["ph"] == "X"]
    on_unit = [event for event in slices if event["tid"] == tracks["SIMD 2 matrix unit"]]
    assert [event["dur"] for event in on_unit] == 36 * [0.032]
    wave = sorted((e["ts"], e["dur"]) for e in slices if e["tid"] == tracks["SIMD 2 block 0 wave 2"])
    assert [start + length for start, length in wave[:-1]] == pytest.approx([start for start, _ in wave[1:]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--timing", "--timing-scale", "speed=2"], 'no term "speed"'),
        (["--timing", "--timing-scale", "lds_latency"], "takes TERM=FACTOR"),
        (["--timing", "--timing-scale", "lds_latency=nan"], "can be scaled by 0.01 to 100"),
        (["--timing", "--check"], "nothing to check"),
        (["--timeline", "t.json"], "requires --timing"),
    ],
)
def test_bad_options(options, message):
    outcome = Launch(assemble(MFMA), "gfx950", "k", [None]).attempt(*options)
    assert outcome.status == 2
    assert message in outcome.message


def test_a_launch_sees_the_schedule_that_a_lone_block_writes_before_it():
    settings = "batch=33 heads=8 kv_heads=1 head_dim=128 page_size=16 max_pages=4 pages=132"
    done = wavesmith(
        "compile", "paged_attention", "--target", "gfx950", "--set", settings, "--timing", "--json"
    )
    assert any(launch["matrix_share"] > 0 for launch in json.loads(done.stdout)["estimate"]["launches"])


def test_a_launch_that_lacks_an_earlier_ones_indices_is_noted_and_not_tuned():
    def notes(*options):
        done = wavesmith("compile", "attention", "--target", "gfx950", *options, "--timing", "--json")
        return str([launch["warnings"] for launch in json.loads(done.stdout)["estimate"]["launches"]])

    masked = ["--shape", "1x2x256x64", "--mask=u8"]
    assert "earlier launch" in notes(*masked)
    assert "earlier launch" not in notes(*masked, "--timing-computes")
    assert "earlier launch" not in notes(
        "--shape", "1x2x1x64", "--kv-length", 4096
    )  # A merge reads only data.
    done = wavesmith("tune", "attention", *masked, "--candidates", 1, "--timing", "--device", "sim:gfx950")
    assert (done.returncode, "cannot rank" in done.stderr) == (2, True)
    assert (
        "earlier launch"
        in wavesmith("bench", "attention", *masked, "--timing", "--device", "sim:gfx950").stdout
    )


def test_a_sort_in_a_few_blocks_is_run_for_the_launches_after_it():
    sizes = "tokens=1024 hidden=128 top_k=2 experts=4 gate_up_rows=256"
    done = wavesmith("compile", "moe", "--target", "gfx950", "--set", sizes, "--timing", "--json")
    sort, gate_up, *_ = json.loads(done.stdout)["estimate"]["launches"]
    assert sort["blocks"] == 2
    assert gate_up["matrix_share"] > 0


def test_values_that_are_a_view_of_the_keys_are_estimated():
    sizes = "batch=1 heads=16 kv_heads=1 head_dim=576 value_dim=512 view=v_pages,k_pages pages=5 max_pages=5"
    done = wavesmith("compile", "paged_attention", "--target", "gfx950", "--set", sizes, "--timing", "--json")
    assert json.loads(done.stdout)["estimate"]["microseconds"] > 1


def test_a_block_that_takes_too_long_is_refused(tmp_path):
    (tmp_path / "k.hsaco").write_bytes(assemble("s_sleep 127", passes=100000))
    launch = ["--kernel", "k", "--grid", 1, "--block", 64, "--arg", "null"]
    assert "timing model's limit" in wavesmith("run", tmp_path / "k.hsaco", *launch, "--timing").stderr


def test_bench_tunes_by_measuring_and_calls_no_simulators_time_measured():
    words = ["bench", "gemm", "--shape", "16x64x64", "--tune", "--candidates", 1, "--timing"]
    text = wavesmith(*words, "--device", "sim:gfx950").stdout
    *_, measured, estimated, ratio = text.partition("estimated / measured")[2].split()
    assert (measured, ratio) == ("-", "-")
    assert float(estimated) > 1


def test_tune_goes_by_estimates_and_stores_nothing():
    words = ["tune", "gemm", "--shape", "512x512x256", "--candidates", 2, "--timing", "--device"]
    report = json.loads(wavesmith(*words, "sim:gfx950", "--json").stdout)
    [row] = report["rows"]
    assert (report["estimated"], report["stored_in"], len(row["candidates"])) == (True, None, 2)
    assert (
        1 < row["estimated_microseconds"] <= min(one["estimated_microseconds"] for one in row["candidates"])
    )
    assert "only AMD's chips" in wavesmith(*words, "sim:sm_90a").stderr


def test_compile_estimates_an_operator_by_source_line():
    done = wavesmith("compile", "gemm", "--target", "gfx942", "--shape", "4096x4096x1024", "--timing")
    assert done.returncode == 0, done.stderr
    assert "Nothing here was measured" in done.stdout
    assert "steady loop" in done.stdout
    assert ".cpp:" in done.stdout.partition("by place")[2]
    assert "only AMD's chips" in wavesmith("compile", "gemm", "--target", "sm_90a", "--timing").stderr
