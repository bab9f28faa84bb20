// Encodes messages as ibsim's datagrams, adding what ibsim lacks: P_Key, SL, GRH and any length.
//
// ibsim forwards eight bytes of a record that it never reads. They hold the P_Key, the SL and the
// size. A message is its MAD followed by its GRH, if any; what does not fit the first record
// follows in further ones, each under a copy of the MAD's header so that it is routed alike.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "mad/packet.hpp"

namespace madtun {

struct SimRecord {
  Lid destination;
  Be16 unused_1;
  Lid source;  // If zero, ibsim sets it.
  Be16 unused_2;
  Be32 destination_qp;
  Be32 source_qp;
  Be32 status;
  Be32 position;  // Padding to ibsim. In a first record the MAD's size, later the data's offset.
  uint8_t flags;  // This and the next two are the upper half of ibsim's length.
  uint8_t sl;
  Pkey pkey;
  Be32 length;
  Octets<kMadSize> mad;
};
static_assert(sizeof(SimRecord) == 288);

struct SimMessage {
  Peer peer{};
  Gid local_gid;
  Pkey pkey;  // Zero from a sender that carries none.
  Mad mad;
};

std::vector<SimRecord> encode_records(const SimMessage& message);

class SimReassembler {
 public:
  std::optional<SimMessage> add(const SimRecord& record);

 private:
  struct Partial {
    SimRecord first;
    Mad bytes;
  };

  // Bounded. An arbitrary entry is evicted, since only a killed sender leaves a stale one.
  std::map<std::pair<Lid, Tid>, Partial> partials_;
};

}  // namespace madtun
