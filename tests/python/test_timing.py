"""`TimingMethod`, with contenders that are Python functions."""

import pytest

import wavesmith as ws


@pytest.fixture
def simulator():
    return ws.Device.open("sim:gfx942")


def test_each_contender_is_captured_with_every_input_set(simulator):
    stream = simulator.create_stream()
    buffers = [[simulator.upload([0], ws.u8) for _ in range(3)] for _ in range(2)]
    contenders = [lambda i, own=own: stream.fill(own[i], i + 1) for own in buffers]
    assert len(ws.TimingMethod.on(simulator).time(stream, contenders, 3)) == 2
    assert [[buffer.values()[0] for buffer in own] for own in buffers] == [[1, 2, 3]] * 2


def test_a_framework_records_its_own_graphs_and_they_take_turns(simulator):
    launches, replays, kept = [], [], []

    def record(enqueue):
        launches.clear()
        enqueue()
        kept.append(enqueue)
        graph = "".join(launches)
        return lambda: replays.append(graph)

    method = ws.TimingMethod(graph_seconds=0, pause_seconds=0, rounds=2)
    method.time(
        simulator.create_stream(), [lambda i, c=c: launches.append(f"{c}{i}") for c in "ab"], 2, record
    )
    assert replays == ["a0a1", "b0b1"] * 3  # The first replay is not timed.
    kept[0]()
    assert launches[-2:] == ["a0", "a1"]


def test_a_contenders_exception_comes_through(simulator):
    method, stream = ws.TimingMethod.on(simulator), simulator.create_stream()
    with pytest.raises(ZeroDivisionError):
        method.time(stream, [lambda i: 1 / i])
    with pytest.raises(TypeError, match="not callable"):
        method.time(stream, [print], record=lambda _: None)
    with pytest.raises(ws.Error, match="1 to 1024 input sets"):
        method.time(stream, [print], 0)
