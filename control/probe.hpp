// The messages of `madtun doctor --probe`. The client starts a probe, and then polls the report
// until `running` is false. So no request blocks on a client or on the fabric.
#pragma once

#include <vector>

#include "control/check_result.hpp"
#include "control/json.hpp"

namespace madtun {

// Intended for public bug reports, so it contains no key, GUID or VF name.
struct ProbedPort {
  std::string device;
  int number = 0;
  std::string link_layer;
  std::optional<size_t> guid_slots;
  std::optional<bool> sa_hardened;
  CheckResults findings;
  MADTUN_FIELDS(device, number, link_layer, guid_slots, sa_hardened, findings)
};

struct ProbeReport {
  bool running = false;
  std::string madtund;  // The service's version.
  OptionalText libibumad;
  std::vector<ProbedPort> ports;
  MADTUN_FIELDS(running, madtund, libibumad, ports)
};

// A probe that is already running on a port continues.
struct ProbeStartRequest {
  MADTUN_REQUEST("probe start", std::nullptr_t)
};

struct ProbeReportRequest {
  MADTUN_REQUEST("probe report", ProbeReport)
};

}  // namespace madtun
