// libsa-tap.so: preloaded in OpenSM before the lab library, it logs every SA MAD that OpenSM
// receives or sends. Tests count the service's requests here, independently of its own counters.
//
// Each entry of the file $SA_TAP_LOG is an Entry, which tests/support/sa_tap.py reads.
#include <dlfcn.h>
#include <endian.h>
#include <fcntl.h>
#include <infiniband/umad.h>
#include <infiniband/umad_types.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace {

struct Entry {
  uint16_t is_from_sa;
  uint16_t lid;  // Of the other end.
  uint32_t length;
  std::array<uint8_t, sizeof(umad_packet)> mad;
};

void log_mad(bool is_from_sa, void* umad, int length) {
  static const char* const kPath = std::getenv("SA_TAP_LOG");
  static const int kLog = kPath != nullptr ? open(kPath, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
  const void* const mad = umad_get_mad(umad);
  if (static_cast<const umad_hdr*>(mad)->mgmt_class != UMAD_CLASS_SUBN_ADM) return;
  Entry entry{is_from_sa, be16toh(umad_get_mad_addr(umad)->lid), static_cast<uint32_t>(length), {}};
  std::memcpy(entry.mad.data(), mad, std::min<size_t>(entry.length, entry.mad.size()));
  // A lost entry could make a test pass incorrectly.
  if (write(kLog, &entry, sizeof entry) != sizeof entry) std::abort();
}

template <class Function>
Function* find_next_symbol(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

int umad_send(int portid, int agentid, void* umad, int length, int timeout_ms, int retries) {
  static auto* const kSend = find_next_symbol<decltype(umad_send)>("umad_send");
  log_mad(true, umad, length);
  return kSend(portid, agentid, umad, length, timeout_ms, retries);
}

int umad_recv(int portid, void* umad, int* length, int timeout_ms) {
  static auto* const kReceive = find_next_symbol<decltype(umad_recv)>("umad_recv");
  const int agent = kReceive(portid, umad, length, timeout_ms);
  if (agent >= 0 && umad_status(umad) == 0) log_mad(false, umad, *length);
  return agent;
}
