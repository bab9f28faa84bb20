// The messages of `madtun reach`.
#pragma once

#include <vector>

#include "control/peer_address.hpp"

namespace madtun {

struct PathStatus {
  Gid sgid, dgid;
  Lid slid, dlid;
  Pkey pkey;  // From the VF's P_Key table.
  unsigned sl = 0;
  std::optional<unsigned> mtu;      // In bytes.
  std::optional<double> rate_gbps;  // This and `mtu` are null for an unknown code.
  MADTUN_FIELDS(sgid, dgid, slid, dlid, pkey, sl, mtu, rate_gbps)
};

// A condition that prevents a connection, or whose effect cannot be determined on this host.
struct ReachReason {
  static constexpr const char *kYes = "yes", *kNo = "no", *kUnknown = "unknown";

  std::string reason;  // These names are public: add, never rename.
  std::string detail, remedy;
  std::string result = kNo;  // kNo or kUnknown.
  MADTUN_FIELDS(result, reason, detail, remedy)
};

struct ReachReply {
  std::string vf;
  PeerAddress peer;
  std::string result;                   // kNo if any reason has it; kYes if there is no reason.
  bool reachable = false;               // Whether `result` is kYes.
  std::optional<PathStatus> path;       // Also set if a reason prevents a connection over it.
  OptionalText reason, detail, remedy;  // Those of the first element of `reasons`.
  std::vector<ReachReason> reasons;
  std::vector<Pkey> vf_pkeys;
  std::vector<Pkey> peer_pkeys;  // Only the keys that could be determined.
  MADTUN_FIELDS(vf, peer, result, reachable, path, reason, detail, remedy, reasons, vf_pkeys,
                peer_pkeys)
};

struct ReachRequest {
  std::string vf;
  PeerAddress peer;
  MADTUN_REQUEST("reach", ReachReply, vf, peer)
  MADTUN_OPEN_TO_OWNERS
};

}  // namespace madtun
