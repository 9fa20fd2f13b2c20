#include <array>
#include <atomic>
#include <cstdlib>

#include "core/text.h"
#include "plait/error.h"
#include "plait/plan.h"
#include "runtime/driver.h"

namespace plait {
namespace {

constexpr int kib = 1024;
constexpr std::array typical_targets{
    Target{},
    Target{80, 108, 163 * kib},   // A100
    Target{86, 84, 99 * kib},     // A40
    Target{87, 16, 163 * kib},    // Jetson AGX Orin
    Target{89, 142, 99 * kib},    // L40S
    Target{90, 132, 227 * kib},   // H100 SXM
    Target{100, 148, 227 * kib},  // B200
    Target{103, 148, 227 * kib},  // B300
    Target{110, 20, 227 * kib},   // Jetson Thor
    Target{120, 170, 99 * kib},   // RTX 5090
    Target{121, 48, 99 * kib},    // GB10
};

bool invariant_by_environment() {
  const char* found = std::getenv("PLAIT_BATCH_INVARIANT");
  const std::string_view value = found == nullptr ? "" : found;
  if (!value.empty() && value != "0" && value != "1") {
    fail<ValueError>("PLAIT_BATCH_INVARIANT is '", value, "'; expected 0 or 1");
  }
  return value == "1";
}

std::atomic<bool>& invariant_mode() {
  static std::atomic<bool> on = invariant_by_environment();
  return on;
}

}  // namespace

void set_batch_invariant(bool on) { invariant_mode() = on; }
bool is_batch_invariant() { return invariant_mode(); }

Target Target::named(std::string_view name) {
  for (const Target& target : typical_targets) {
    if (target.name() == name) return target;
  }
  const auto format = [](const Target& target) { return target.name(); };
  fail<ValueError>("target is '", name, "'; expected ", join(typical_targets, format, " or "));
}

Target Target::of(Device device) {
  return device.kind == Device::Kind::cpu ? Target{} : Driver::get().gpu(device.index).target;
}

std::string Target::name() const { return arch == 0 ? "cpu" : concat("sm_", arch); }

std::string to_string(const Plan& plan) {
  std::string text =
      concat(plan.algorithm, " on ", plan.target.name(), "\n  kernel: ", plan.kernel);
  if (plan.target.arch != 0) {
    text += concat("\n  launch: ", plan.grid[0], " x ", plan.grid[1], " x ", plan.grid[2],
                   " blocks of ", plan.threads, " threads, ", plan.shared_bytes,
                   " bytes of shared memory", plan.dependent_launch ? ", dependent" : "");
  }
  text += concat("\n  workspace: ", plan.workspace_bytes, " bytes");
  for (const std::string& note : plan.notes) text += concat("\n  note: ", note);
  return text;
}

}  // namespace plait
