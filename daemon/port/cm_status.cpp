#include "daemon/port/cm_status.hpp"

#include <utility>

namespace madtun {

CmStatus make_cm_status(CmOwnership ownership, Wire& wire) {
  const std::string limitation = "VFs can connect only to each other, because ";
  std::string error = wire.get_steering_error();
  switch (ownership) {
    case CmOwnership::owned:
      return {"owned", "madtund holds CM, so the host has no RDMA-CM on this adapter"};
    case CmOwnership::shared:
      if (error.empty()) return {"shared", "the host and the VFs share CM, through madtun_cm"};
      return {"shared", "the module madtun_cm has refused a rule", std::move(error), true};
    case CmOwnership::taken:
    case CmOwnership::off:
      break;
  }
  const std::string_view state = ownership == CmOwnership::taken ? "taken" : "off";
  if (!wire.get_placeholder_reason().empty()) return {state, "the port has no adapter"};
  if (wire.get_cm_steering() != nullptr) {
    return {state, limitation + "another process receives this port's MADs from madtun_cm",
            "stop the other madtund, and reload this one", true};
  }
  if (!error.empty())
    return {state, limitation + "the module madtun_cm is unusable", std::move(error), true};
  if (ownership == CmOwnership::off) {
    return {state, limitation + "the module madtun_cm is not loaded",
            "install madtun-cm-dkms, or set own_cm = true at the price of the host's RDMA-CM"};
  }
  return {state, limitation + "own_cm is set, but the kernel's ib_cm has CM",
          "install madtun-cm-dkms, which shares CM with the host; or run "
          "/usr/share/madtun/acquire-cm, which reloads ib_cm and its users, such as ib_ipoib, and "
          "leaves the host without RDMA-CM on this adapter",
          true};
}

}  // namespace madtun
