// The library's timing harness, for contenders that are Python functions.

#include "wavesmith/operator/timing.hpp"

#include "binding.hpp"

namespace wavesmith::python {
namespace {

// The functions that `TimingMethod` copies run without the GIL, so they own no Python object. This owns them.
class PythonTrial {
 public:
  PythonTrial(nb::handle stream, nb::handle contenders, nb::handle record)
      : stream_(stream), contenders_(contenders), record_(record) {}

  [[nodiscard]] std::vector<Contender> contenders() const {
    std::vector<Contender> list;
    for (const nb::handle contender : contenders_) {
      list.emplace_back([contender](int set) {
        const GilHeld held;
        contender(set);
      });
    }
    return list;
  }

  std::function<void()> record(const std::function<void()>& enqueue) {
    const GilHeld held;
    // Python may keep this function for longer than the trial, so it keeps the contenders alive.
    const nb::object in_python = nb::cpp_function([enqueue, kept = contenders_] { enqueue(); });
    const nb::object replay = record_.is_none() ? captured(in_python) : record_(in_python);
    replays_.append(replay);
    return [function = nb::handle(replay)] {
      const GilHeld held_again;
      function();
    };
  }

 private:
  // Through Python's own `Stream.capture`, whose graph keeps the buffers that it uses.
  [[nodiscard]] nb::object captured(nb::handle enqueue) const {
    return nb::module_::import_("functools")
        .attr("partial")(stream_.attr("launch"), stream_.attr("capture")(enqueue));
  }

  nb::handle stream_;
  nb::tuple contenders_;
  nb::handle record_;
  nb::list replays_;
};

std::vector<double> time_contenders(const TimingMethod& method, nb::pointer_and_handle<Stream> stream,
                                    nb::handle contenders, int sets, nb::handle record) {
  PythonTrial trial(stream.h, contenders, record);
  const std::vector<Contender> list = trial.contenders();
  const GilReleased released;
  return method.time(*stream.p, list, sets, std::bind_front(&PythonTrial::record, &trial));
}

}  // namespace

void bind_timing(nb::module_& m) {
  const TimingMethod usual;
  nb::class_<TimingMethod>(m, "TimingMethod",
                           "How times are taken: input sets take turns in graphs, and contenders in rounds.")
      .def(nb::init<double, double, double, int>(), nb::kw_only(), "rotated_bytes"_a = usual.rotated_bytes,
           "graph_seconds"_a = usual.graph_seconds, "pause_seconds"_a = usual.pause_seconds,
           "rounds"_a = usual.rounds)
      .def_ro("rotated_bytes", &TimingMethod::rotated_bytes)
      .def_ro("graph_seconds", &TimingMethod::graph_seconds)
      .def_ro("pause_seconds", &TimingMethod::pause_seconds)
      .def_ro("rounds", &TimingMethod::rounds)
      .def_static("on", &TimingMethod::on, "device"_a,
                  "The defaults on a GPU, and one launch on a simulator.")
      .def("for_search", &TimingMethod::for_search, "A shorter method, for finding the best of many.")
      .def("sets_for", &TimingMethod::sets_for, "set_bytes"_a,
           "How many input sets of this size must take turns, so that L2 holds none of them.")
      .def("time", &time_contenders, "stream"_a, "contenders"_a, "sets"_a = 1, "record"_a = nb::none(),
           nb::sig("def time(self, stream: Stream, contenders: "
                   "collections.abc.Sequence[collections.abc.Callable[[int], object]], sets: int = 1, "
                   "record: collections.abc.Callable[[collections.abc.Callable[[], object]], "
                   "collections.abc.Callable[[], object]] | None = None) -> list[float]"),
           "The median seconds of one launch, for each contender. A contender queues one launch on the "
           "stream, with "
           "the input set whose number it is given.\n\n"
           "`record(enqueue)` takes the place of `Stream.capture`, for a framework that must record its own "
           "graphs. It returns a function that replays the graph on the stream.");
}

}  // namespace wavesmith::python
