"""Hand-written machine code: the rules for waits at their edges, instructions that compilers seldom pick, and
damaged files."""

import json
import subprocess
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from code_objects import IS_LONG_RUN, PROGRAM, Launch, clang

LANES = np.arange(64)

KERNEL = """
.text
.globl {name}
.p2align 8
.type {name},@function
{name}:
  s_load_dwordx2 s[0:1], s[0:1], 0
  v_lshlrev_b32 v0, 4, v0
  s_waitcnt lgkmcnt(0)
  global_load_dwordx4 v[4:7], v0, s[0:1]
  s_waitcnt vmcnt(0)
  ds_write_b128 v0, v[4:7]
  s_waitcnt lgkmcnt(0)
  s_mov_b32 s2, 1024
  s_mov_b32 s3, 0x27000
  s_mov_b32 m0, 0
  s_nop 0
  {body}
  s_waitcnt vmcnt(0) lgkmcnt(0)
  s_nop 15
  s_nop 3
  global_store_dwordx4 v0, v[4:7], s[0:1]
  s_endpgm
.rodata
.p2align 6
.amdhsa_kernel {name}
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_group_segment_fixed_size 1024
  .amdhsa_float_denorm_mode_32 3
  .amdhsa_next_free_vgpr 96
  .amdhsa_next_free_sgpr 16
  .amdhsa_accum_offset 64
.end_amdhsa_kernel
"""
METADATA = """
  - {{.name: {name}, .symbol: {name}.kd, .kernarg_segment_size: 8, .kernarg_segment_align: 8,
     .group_segment_fixed_size: 1024, .private_segment_fixed_size: 0, .wavefront_size: 64, .sgpr_count: 16,
     .vgpr_count: 96, .max_flat_workgroup_size: 64,
     .args: [{{.offset: 0, .size: 8, .value_kind: global_buffer, .address_space: global}}]}}"""


def launch(body, chip="gfx950", *words):
    """The body finds four words a lane in v4 to v7, in LDS, and in the buffer s[0:3], each at offset v0. It
    leaves its results in v4 to v7. Its lines may be parted by semicolons."""
    source = KERNEL.format(name="k", body=body.replace(";", "\n"))
    source += ".amdgpu_metadata\n---\namdhsa.version: [1, 2]\namdhsa.kernels:" + METADATA.format(name="k")
    data = np.zeros((64, 4), np.uint32)
    for column, values in enumerate(words):
        data[:, column] = values
    return Launch(clang(source + "\n...\n.end_amdgpu_metadata\n", chip, "-xassembler"), chip, "k", [data])


MFMA = "v_mfma_f32_16x16x16_f16 v[8:11], v[4:5], v[6:7], v[12:15]"
F8F6F4 = "v_mfma_f32_16x16x128_f8f6f4 v[8:11], v[16:23], v[24:31], v[8:11]"
# The wait states that gfx942 and gfx950 need between two instructions.
HAZARDS = [
    (MFMA, "v_mov_b32 v4, v11", 7, 8),
    (MFMA, "v_mov_b32 v8, 0", 7, 8),
    (MFMA, "ds_write_b32 v0, v9", 7, 8),
    (MFMA, "v_mfma_f32_16x16x16_f16 a[0:3], v[8:9], v[6:7], 0", 7, 8),
    (MFMA, "v_mfma_f32_16x16x16_f16 v[16:19], v[4:5], v[6:7], v[10:13]", 5, 6),
    (MFMA, "v_mfma_f32_16x16x16_bf16 v[8:11], v[4:5], v[6:7], v[8:11]", 5, 5),
    (MFMA, "v_mov_b32 v12, 0", 3, 3),
    ("v_mfma_f32_32x32x8_f16 a[0:15], v[4:5], v[6:7], 0", "v_accvgpr_read_b32 v4, a15", 11, 12),
    ("v_mfma_f32_16x16x4_f32 v[8:11], v4, v5, 0", "v_mov_b32 v4, v8", 10, 10),
    (F8F6F4, "v_mov_b32 v4, v8", None, 12),
    ("v_mfma_f32_16x16x128_f8f6f4 v[8:11], v[16:19], v[24:27], 0 cbsz:4 blgp:4", "v_mov_b32 v4, v8", None, 8),
    ("v_smfmac_f32_16x16x128_fp8_fp8 v[8:11], v[16:19], v[24:31], v4", "v_mov_b32 v4, v8", None, 8),
    ("v_mov_b32 v4, 0", MFMA, 2, 2),
    ("v_cmpx_eq_u32 vcc, v0, v0", MFMA, 4, 4),
    ("v_readfirstlane_b32 s2, v4", "buffer_load_dword v4, v0, s[0:3], 0 offen", 5, 5),
    ("v_readfirstlane_b32 s4, v4", "v_readlane_b32 s5, v5, s4", 4, 4),
    ("v_cmp_eq_u32 vcc, v4, v5", "v_cndmask_b32 v4, v5, v6, vcc", 2, 2),
    ("v_cmp_eq_u32 vcc, v4, v5", "v_div_fmas_f32 v4, v5, v6, v7", 4, 4),
    ("s_mov_b32 m0, 0", "global_load_lds_dword v0, s[0:1]", 1, 1),
    ("v_mov_b32 v4, 0", "v_readfirstlane_b32 s4, v4", 1, 1),
    ("v_mov_b32 v4, 0", "v_mov_b32_dpp v5, v4 row_shr:1", 2, 2),
    ("v_mov_b32 v4, 0", "v_permlane32_swap_b32 v5, v4", None, 2),
    ("v_exp_f32 v4, v5", "v_add_f32 v5, v4, v4", 1, 1),
    ("v_dot2_f32_f16 v4, v5, v6, v7", "v_add_f32 v5, v4, v4", 3, 3),
    ("global_store_dwordx4 v0, v[4:7], s[0:1]", "v_mov_b32 v7, 0", 2, 2),
]
CDNA2_MFMA = "v_mfma_f32_16x16x16f16 v[8:11], v[4:5], v[6:7], v[12:15]"
# As LLVM's hazard recogniser counts them.
CDNA2_HAZARDS = [
    (CDNA2_MFMA, "v_mov_b32 v4, v11", 11),
    (CDNA2_MFMA, "v_mfma_f32_16x16x16f16 v[16:19], v[4:5], v[6:7], v[10:13]", 8),
    (CDNA2_MFMA, "v_mfma_f64_16x16x4f64 v[16:23], v[4:5], v[6:7], v[4:11]", 9),
    (CDNA2_MFMA, "v_mov_b32 v12, 0", 7),
    ("v_mfma_f32_32x32x8bf16_1k a[0:15], v[4:5], v[6:7], 0", "v_accvgpr_read_b32 v4, a15", 19),
    ("v_mfma_f32_16x16x4f32 v[8:11], v4, v5, 0", "v_mov_b32 v4, v8", 11),
    ("v_mfma_f64_16x16x4f64 v[8:15], v[4:5], v[6:7], 0", "ds_write_b32 v0, v9", 18),
    ("s_mov_b32 m0, 0", "global_load_dword v0, s[0:1] lds", 1),
    ("global_store_dwordx4 v0, v[4:7], s[0:1]", "v_mov_b32 v7, 0", 1),
]


@pytest.mark.parametrize(
    ("chip", "first", "second", "count"),
    [
        (chip, first, second, count)
        for first, second, *counts in HAZARDS
        for chip, count in zip(["gfx942", "gfx950"], counts, strict=True)
        if count is not None and (IS_LONG_RUN or chip == "gfx950" or counts[0] != counts[1])
    ]
    + [("gfx90a", *row) for row in CDNA2_HAZARDS],
)
def test_one_wait_state_too_few_is_reported(chip, first, second, count):
    # The first pair is far enough apart, and the second is not.
    gaps = ["s_nop 0;" * states for states in (count, count - 1)]
    outcome = launch(
        "".join(f"{first}; {gap} {second}; s_waitcnt 0; s_nop 15;" for gap in gaps), chip
    ).attempt("--check")
    assert outcome.kinds == {"wait_states"}
    assert f"needs {count} between them, and there are {count - 1}." in outcome.message
    assert f"there are {count}." not in outcome.message


def test_cdna2_waits_by_itself_where_cdna3_needs_wait_states():
    body = "v_exp_f32 v4, v5; v_add_f32 v5, v4, v4; v_readfirstlane_b32 s4, v5; v_mov_b32 v6, s4"
    launch(body, "gfx90a").run()
    assert launch(body, "gfx942").attempt("--check").kinds == {"wait_states"}


def test_a_buffer_copy_may_follow_a_write_of_m0_at_once():
    launch("s_mov_b32 m0, 0; buffer_load_dword v0, s[0:3], 0 offen lds").run()


# Twelve faults of one rule, and then one of another.
MANY_FAULTS = "v_exp_f32 v4, v5; v_add_f32 v5, v4, v4;" * 12 + "v_mov_b32_dpp v6, v5 row_shr:1"


def test_findings_of_one_rule_do_not_hide_those_of_another():
    message = launch(MANY_FAULTS).attempt("--check").message
    assert message.count("[transcendental]") == 8
    assert message.count("[cross_lane]") == 1


@pytest.mark.parametrize(
    ("names", "status", "words"),
    [
        ("transcendental", 1, "[cross_lane]"),
        ("transcendental,cross_lane", 0, ""),
        ("wait_states", 0, ""),
        ("race,transcendent", 2, 'lists "transcendent"'),
        ("stopped", 2, 'lists "stopped"'),
    ],
)
def test_a_rule_or_a_kind_can_be_ignored(monkeypatch, names, status, words):
    monkeypatch.setenv("WAVESMITH_CHECK_IGNORE", names)
    outcome = launch(MANY_FAULTS).attempt("--check")
    assert outcome.status == status
    assert words in outcome.message
    assert "[transcendental]" not in outcome.message


def load(register):
    return f"global_load_dword v{register}, v0, s[0:1];"


def read(register):
    return f"ds_read_b32 v{register}, v0;"


USE = ";v_mov_b32 v4, v8"
SCALAR_LOAD = "s_load_dword s4, s[0:1], 0;"
COPY = "buffer_load_dword v0, s[0:3], 0 offen lds;"


@pytest.mark.parametrize(
    ("right", "wrong", "advice"),
    [
        (
            load(8) + load(9) + "s_waitcnt vmcnt(1)" + USE,
            load(8) + load(9) + "s_waitcnt vmcnt(2)" + USE,
            "vmcnt(1)",
        ),
        (load(8) + 63 * load(9) + USE, load(8) + 62 * load(9) + USE, "vmcnt(62)"),
        (read(8) + 15 * read(9) + USE, read(8) + 14 * read(9) + USE, "lgkmcnt(14)"),
        (load(8) + load(8), load(8) + read(8), "overwrites it"),
        (
            read(8) + read(9) + SCALAR_LOAD + "s_waitcnt lgkmcnt(1)" + USE,
            read(8) + SCALAR_LOAD + "s_waitcnt lgkmcnt(1)" + USE,
            "lgkmcnt(0)",
        ),
        (
            SCALAR_LOAD + "s_waitcnt lgkmcnt(0); s_mov_b32 s5, s4",
            SCALAR_LOAD + read(8) + "s_waitcnt lgkmcnt(1); s_mov_b32 s5, s4",
            "any order",
        ),
        (
            COPY + "s_waitcnt vmcnt(0);" + read(4),
            COPY + "s_waitcnt lgkmcnt(0);" + read(4),
            "must wait for that copy",
        ),
    ],
    ids=["in order", "full vmcnt", "full lgkmcnt", "two loads", "beside a scalar load", "scalar", "copy"],
)
def test_wait_counts(right, wrong, advice):
    launch(right).run()
    outcome = launch(wrong).attempt("--check")
    assert outcome.status == 1
    assert advice in outcome.message


def test_in_lockstep_a_copy_lands_before_its_wait(monkeypatch):
    # The copy packs each lane's first word at the start of LDS.
    early_read = launch(COPY + "v_lshrrev_b32 v1, 2, v0; ds_read_b32 v5, v1", "gfx950", LANES)
    assert (early_read.attempt().arrays[0][:, 1] == 0xFFFFFFFF).all()
    monkeypatch.setenv("WAVESMITH_LOCKSTEP", "1")
    np.testing.assert_array_equal(early_read.attempt().arrays[0][:, 1], LANES)
    assert "must wait for that copy" in early_read.attempt("--check").message


def bits(values):
    return np.asarray(values, np.float32).view(np.uint32)


OLD = 99
MOVES = {
    "v_mov_b32_dpp v4, v5 quad_perm:[3,0,0,1]": LANES // 4 * 4 + np.tile([3, 0, 0, 1], 16),
    "v_mov_b32_dpp v4, v5 row_shl:3": np.where(LANES % 16 < 13, LANES + 3, OLD),
    "v_mov_b32_dpp v4, v5 row_shr:2 bound_ctrl:1": np.where(LANES % 16 >= 2, LANES - 2, 0),
    "v_mov_b32_dpp v4, v5 row_ror:1 bank_mask:0x1": np.where(
        LANES % 16 < 4, np.roll(LANES.reshape(4, 16), 1, 1).ravel(), OLD
    ),
    "v_mov_b32_dpp v4, v5 wave_rol:1": np.roll(LANES, -1),
    "v_mov_b32_dpp v4, v5 row_half_mirror": LANES.reshape(8, 8)[:, ::-1].ravel(),
    "v_mov_b32_dpp v4, v5 row_bcast:15 row_mask:0xa": np.repeat([OLD, 15, OLD, 47], 16),
    "ds_swizzle_b32 v4, v5 offset:swizzle(SWAP,8)": LANES ^ 8,
    "ds_swizzle_b32 v4, v5 offset:swizzle(BROADCAST,16,3)": LANES // 16 * 16 + 3,
    "v_lshlrev_b32 v6, 2, v5; ds_permute_b32 v4, v6, v5 offset:4": np.roll(LANES, 1),
    "v_permlane16_swap_b32 v4, v5": np.where(LANES & 16, LANES - 16, OLD),
    "v_add_u32_sdwa v4, v5, v5 dst_sel:BYTE_2 dst_unused:UNUSED_PRESERVE": LANES << 17 | OLD,
    "v_sub_u16_sdwa v4, v5, v4 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT": (LANES - OLD << 8) % 2**32,
    "s_mov_b32 s2, 40; buffer_load_dwordx3 v[4:6], v0, s[0:3], 0 offen offset:4": np.where(
        LANES < 3, LANES, 0
    ),
    "ds_read_u8_d16_hi v4, v0 offset:4": LANES << 16,
}


@pytest.mark.parametrize("body", MOVES)
def test_moves_as_the_manual_has_them(body):
    np.testing.assert_array_equal(launch(body, "gfx950", OLD, LANES).run()[0][:, 0], MOVES[body])


def test_scaled_conversions_of_fp4():
    body = """v_cvt_scalef32_pk_fp4_f32 v4, v5, v6, 4.0 op_sel:[0,0,0,1]; s_nop 0
              v_cvt_scalef32_pk_f32_fp4 v[6:7], v4, 2.0 op_sel:[0,1,0]"""
    [out] = launch(body, "gfx950", 0x11111111, bits(-10), bits(100)).run()
    assert list(out[0]) == [0x117C1111, bits(-10), bits(-4), bits(12)]


def test_scaled_conversions_of_fp6():
    fill = "".join(f"v_mov_b32 v{8 + i}, {bits(i / 4)}; v_mov_b32 v{24 + i}, -4.0;" for i in range(16))
    body = """v_cvt_scalef32_2xpk16_fp6_f32 v[40:45], v[8:23], v[24:39], 2.0
              v_cvt_scalef32_pk32_f32_fp6 v[8:39], v[40:45], 1.0
              v_mov_b32 v4, v40; v_mov_b32 v5, v18; v_mov_b32 v6, v38; v_mov_b32 v7, v39"""
    [out] = launch(fill + body).run()
    assert list(out[0]) == [0x30 << 6 | 1 << 12 | 0x30 << 18 | 2 << 24, *bits([0.625, 1.875, -2])]


def test_floats_are_packed_as_bytes():
    values = np.resize([-3, 0.5, 1.5, 2.5, 254.6, 300, np.nan, 7.2], 64)
    [out] = launch("v_cvt_pk_u8_f32 v4, v5, v6, v4", "gfx942", 0x11223344, bits(values), LANES // 8).run()
    wanted = np.tile(np.uint8([0x44, 0x33, 0x22, 0x11]), (64, 1))
    wanted[LANES, LANES // 8 % 4] = np.resize([0, 0, 2, 2, 255, 255, 0, 7], 64)
    np.testing.assert_array_equal(out[:, 0], wanted.view(np.uint32).ravel())


def test_vskip_turns_off_all_but_scalar_instructions():
    body = """s_mov_b32 s4, 0; s_setvskip 4, 2
              v_mov_b32 v4, 1; ds_write_b32 v0, v7 offset:4; global_load_dword v6, v0, s[0:1]; s_mov_b32 s4, 9
              s_setvskip 4, 1; ds_read_b32 v5, v0 offset:4; v_mov_b32 v7, s4"""
    [out] = launch(body, "gfx942", 10, 20, 30, 40).run()
    assert list(out[0]) == [10, 20, 30, 9]


def test_a_skipped_load_is_not_counted():
    body = load(8) + "s_setvskip 1, 0;" + load(9) + "s_setvskip 0, 0; s_waitcnt vmcnt(1)" + USE
    assert launch(body).attempt("--check").kinds == {"wait_count"}


@pytest.mark.parametrize(
    ("instruction", "wanted"),
    [
        ("s_store_dword s4, s[0:1], 4", [10, 7, 30, 7]),
        ("s_store_dwordx2 s[4:5], s[0:1], s5 offset:-16 glc", [10, 7, 20, 7]),
        ("s_atomic_add s4, s[0:1], 8", [10, 20, 37, 7]),
        ("s_atomic_dec s4, s[0:1], 0 glc", [7, 20, 30, 10]),
        ("s_atomic_cmpswap s[4:5], s[0:1], 4 glc", [10, 7, 30, 20]),
    ],
)
def test_scalar_stores_and_atomics(instruction, wanted):
    """The first three words of memory afterwards, and s4."""
    body = f"""s_mov_b32 s4, 7; s_mov_b32 s5, 20; {instruction}; s_dcache_wb; s_waitcnt lgkmcnt(0)
               global_load_dwordx3 v[4:6], v0, s[0:1]; v_mov_b32 v7, s4"""
    [out] = launch(body, "gfx942", 10, 20, 30, 40).run()
    assert list(out[0]) == wanted


def test_decode_names_what_no_wave_reaches(tmp_path):
    bodies = {"known": MFMA, "unknown": "s_endpgm; v_cubeid_f32 v4, v5, v6, v7; v_cubeid_f32 v5, v5, v6, v7"}
    for name, body in bodies.items():
        (tmp_path / name).write_bytes(launch(body).binary)
    (tmp_path / "text").write_text("hello")
    command = [PROGRAM, "decode", "--json", "known", "unknown", "text"]
    assert subprocess.run(command[:4], cwd=tmp_path, capture_output=True, check=False).returncode == 0
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    report = json.loads(done.stdout)
    known, unknown, text = report["files"]
    assert (done.returncode, report["decoded"]) == (1, 1)
    assert known["kernels"] == [{"name": "k", "instructions": 17, "refusals": []}]
    [refusal] = unknown["kernels"][0]["refusals"]
    assert "does not know the instruction `v_cubeid_f32`" in refusal
    assert "not an ELF file" in text["error"]


# With v4 to v7 = 10, 20, 30 and 40, and an index of 1: the operands that it applies to, and lane 0's results.
INDEXED = [
    ("DST", "v_writelane_b32 v4, 7, 0", [10, 7, 30, 40]),
    ("SRC0", "v_readlane_b32 s4, v5, 0; s_nop 1; v_mov_b32 v4, s4", [30, 20, 30, 40]),
    ("SRC0", "v_readfirstlane_b32 s4, v6; s_nop 1; v_mov_b32 v4, s4", [40, 20, 30, 40]),
    ("DST", "v_swap_b32 v4, v6", [10, 30, 20, 40]),
    ("SRC0", "v_swap_b32 v4, v6", [40, 20, 30, 10]),
    ("SRC1", "v_pk_mov_b32 v[4:5], v[6:7], v[4:5]", [30, 20, 30, 40]),
    ("SRC1,DST", "v_sub_u32 v4, v7, v5", [10, 10, 30, 40]),
    ("SRC2", "v_add3_u32 v4, v4, v4, v4", [40, 20, 30, 40]),
    # An accumulator that is also the destination follows the destination's bit.
    ("DST", "v_dot4c_i32_i8 v4, v6, v7", [10, 1220, 30, 40]),
    ("SRC2", "v_dot4c_i32_i8 v4, v6, v7", [1210, 20, 30, 40]),
    ("SRC0", "v_mfma_i32_4x4x4_16b_i8 v[4:7], v4, v4, 0", [200] * 4),
    ("DST", "s_set_gpr_idx_mode gpr_idx(SRC0); v_mov_b32 v4, v6", [40, 20, 30, 40]),
    ("SRC0,DST", "ds_read_b32 v4, v0 offset:12", [40, 20, 30, 40]),
]


@pytest.mark.parametrize(("operands", "body", "wanted"), INDEXED)
def test_register_indexing_applies_to_every_vector_instruction(operands, body, wanted):
    body = f"s_set_gpr_idx_on 1, gpr_idx({operands}); {body}; s_set_gpr_idx_off"
    [out] = launch(body, "gfx950", 10, 20, 30, 40).run()
    assert list(out[0]) == wanted


def test_the_checker_follows_indexed_registers():
    body = "global_load_dword v9, v0, s[0:1]; s_set_gpr_idx_on 1, gpr_idx(SRC0); v_mov_b32 v4, v8"
    assert "v9 is used before its load has finished" in str(launch(body).attempt("--check"))


def test_an_mfma_of_sixteen_blocks_that_share_their_a():
    [out] = launch(
        "v_mfma_f32_4x4x1_16b_f32 v[4:7], v4, v5, 1.0 cbsz:1 abid:1", "gfx942", *bits([LANES, LANES])
    ).run()
    np.testing.assert_array_equal(
        out, bits((LANES[:, None] // 8 * 8 + 4 + np.arange(4)) * LANES[:, None] + 1)
    )


def test_a_sparse_mfma_multiplies_the_elements_that_its_indices_pick():
    random = np.random.default_rng(0)
    a_words, b_words = random.integers(-4, 5, (2, 64, 4))
    positions = random.integers(0, 4, (64, 16))
    # Each register of A is its lane's word. So are B's first four, and its other four are 0.
    body = "".join(
        f"v_mov_b32 v{8 + i}, v4; v_mov_b32 v{12 + i}, v5; v_mov_b32 v{16 + i}, 0;" for i in range(4)
    )
    body += "v_mov_b32 v20, v6;" + "".join(f"v_mov_b32 v{4 + i}, 1.0;" for i in range(4))
    body += "s_nop 1; v_smfmac_f32_16x16x128_fp8_bf8 v[4:7], v[8:11], v[12:19], v20"
    [out] = launch(
        body,
        "gfx950",
        a_words.astype(ml_dtypes.float8_e4m3fn).view(np.uint32).ravel(),
        b_words.astype(ml_dtypes.float8_e5m2).view(np.uint32).ravel(),
        (positions << 2 * np.arange(16)).sum(1),
    ).run()
    a, b = np.zeros((2, 16, 128))
    for lane, element in np.ndindex(64, 16):
        row, group = lane % 16, lane // 16
        a[row, 32 * group + element // 2 * 4 + positions[lane, element]] += a_words[lane, element % 4]
        b[row, 16 * group + element] = b_words[lane, element % 4]
    np.testing.assert_array_equal(out, bits(1 + a @ b.T).reshape(4, 4, 16).swapaxes(1, 2).reshape(64, 4))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("v_cubeid_f32 v4, v5, v6, v7", "does not know the instruction `v_cubeid_f32`"),
        ("v_pk_add_u16 v4, v5, v6 neg_lo:[1,0]", "does not know negated integers"),
        ("v_cvt_i32_f32_e64 v4, v5 clamp", "does not know `clamp` on this instruction"),
        ("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 3", "rounds only to nearest even"),
        ("v_mov_b32 v200, 0", "beyond those that the kernel's descriptor asks for"),
        ("global_load_dword v4, v0, s[0:1] offset:16", "out of bounds: 4 bytes at offset 1024"),
        ("s_trap 2", "the kernel traps"),
    ],
)
def test_what_cannot_run_is_named_with_its_address(body, words):
    program = launch(body)
    outcome = program.attempt()
    assert outcome.status == 1
    assert words in outcome.message
    assert f"{program.instructions()[11][0] % 256:02x}: {body.split()[0]}" in outcome.message


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (".long 0xffffffff", "0xffffffff at 0x"),
        ("s_branch 30000", "outside its code"),
        ("s_branch -1", "going round a loop"),
    ],
)
def test_code_that_goes_astray_is_stopped(body, words):
    outcome = launch(body).attempt()
    assert outcome.status == 1
    assert words in outcome.message


def test_damaged_files_end_in_an_answer_or_a_message():
    whole = launch(f"{MFMA}; s_nop 7; {COPY} s_waitcnt 0; {read(4)}")
    random = np.random.default_rng(4)
    statuses = set()
    for attempt in range(3000 if IS_LONG_RUN else 60):
        binary = np.frombuffer(whole.binary, np.uint8).copy()
        # Much of the file is padding, so the damage goes beside bytes that are in use.
        places = random.choice(np.flatnonzero(binary[:-8]), 4) + random.integers(0, 4, 4)
        binary[places] = random.integers(0, 256, 4)
        size = random.integers(len(binary)) if attempt % 10 == 0 else len(binary)
        outcome = replace(whole, binary=binary[:size].tobytes()).attempt("--check")
        assert outcome.status in (0, 1, 2), (attempt, outcome.message)
        assert "Sanitizer" not in outcome.message
        assert "runtime error" not in outcome.message
        statuses.add(outcome.status)
    assert {1, 2} <= statuses
