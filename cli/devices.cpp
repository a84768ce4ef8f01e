#include "commands.hpp"
#include "messages.hpp"

namespace wavesmith::cli {

Device open_device(const DeviceChoice& choice) {
  const SimOptions simulation = {.check = choice.check,
                                 .seed = static_cast<std::uint64_t>(choice.seed.value_or(0)),
                                 .resident = choice.resident.value_or(0)};
  Device device = Device::open(choice.name, {.sim = simulation});
  if (choice.name == "auto") note("--device auto took {} ({}).", device.name(), device.info().description);
  if (!device.is_simulated() && (choice.seed || choice.resident)) {
    refuse("--seed and --resident steer a simulator, and {} is a GPU.\n  Add --device sim:{}.", device.name(),
           device.target().name);
  }
  return device;
}

DevicesResult run(const DevicesRequest& /*request*/) {
  return {.devices = Device::list(), .automatic = Device::open("auto").name()};
}

}  // namespace wavesmith::cli
