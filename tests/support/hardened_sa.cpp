// libhardened-sa.so: preloaded in OpenSM, it drops the requests that NVIDIA's enhanced trust model
// drops. It lets through any request with a key, since OpenSM itself drops a wrong one.
//
// $HARDENED_SA is a list of words:
//   untrusted        drop what has no key and is not on the model's list
//   allow-aliases    put a GUIDInfoRecord Set or Delete on that list
//   ignore-aliases   drop those two, whatever their key
//   refuse-aliases   have OpenSM answer those two with an error
//   ignore-grh       drop what has a GRH, as if the sender's adapter had
//
// The allow list is implemented independently of the service's, so that they cannot share a bug.
#include <dlfcn.h>
#include <endian.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include <infiniband/umad_types.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace {

bool has_rule(const char* rule) {
  const char* const rules = std::getenv("HARDENED_SA");
  return rules != nullptr && std::strstr(rules, rule) != nullptr;
}

bool is_write(const umad_hdr& header) {
  return header.method == UMAD_METHOD_SET || header.method == UMAD_SA_METHOD_DELETE;
}

bool is_allowed_untrusted(const umad_sa_packet& request) {
  constexpr uint64_t kDgidOrDlid = 1 << 2 | 1 << 4, kSgidOrSlid = 1 << 3 | 1 << 5;
  const umad_hdr& header = request.mad_hdr;
  const uint64_t comp_mask = be64toh(request.comp_mask);
  switch (be16toh(header.attr_id)) {
    case UMAD_SA_ATTR_MCMEMBER_REC:
    case UMAD_SA_ATTR_SERVICE_REC:
      return header.method == UMAD_METHOD_GET || is_write(header);
    case UMAD_SA_ATTR_PATH_REC:
      return header.method == UMAD_METHOD_GET ||
             ((comp_mask & kDgidOrDlid) != 0 && (comp_mask & kSgidOrSlid) != 0);
    case UMAD_ATTR_CLASS_PORT_INFO:
      return header.method == UMAD_METHOD_GET;
    case UMAD_ATTR_INFORM_INFO:
      return header.method == UMAD_METHOD_SET;
    case UMAD_SA_ATTR_GUID_INFO_REC:
      // The lab library queries its aliases with an agent id of zero. An adapter would store them.
      return is_write(header) ? has_rule("allow-aliases")
                              : (be64toh(header.tid) >> 32 & 0xffff) == 0;
    default:
      return false;
  }
}

bool is_dropped(void* umad) {
  auto& request = *static_cast<umad_sa_packet*>(umad_get_mad(umad));
  const umad_hdr& header = request.mad_hdr;
  if (header.mgmt_class != UMAD_CLASS_SUBN_ADM || (header.method & UMAD_METHOD_RESP_MASK) != 0)
    return false;
  if (has_rule("ignore-grh") && umad_get_mad_addr(umad)->grh_present != 0) return true;
  if (be16toh(header.attr_id) == UMAD_SA_ATTR_GUID_INFO_REC && is_write(header)) {
    if (has_rule("ignore-aliases")) return true;
    if (has_rule("refuse-aliases")) request.comp_mask = 0;
  }
  uint64_t key = 0;
  std::memcpy(&key, request.sm_key, sizeof key);
  return has_rule("untrusted") && key == 0 && !is_allowed_untrusted(request);
}

}  // namespace

int umad_recv(int portid, void* umad, int* length, int timeout_ms) {
  static auto* const kReceive =
      reinterpret_cast<decltype(umad_recv)*>(dlsym(RTLD_NEXT, "umad_recv"));
  for (const int capacity = *length;; *length = capacity) {
    const int agent = kReceive(portid, umad, length, timeout_ms);
    if (agent < 0 || umad_status(umad) != 0 || !is_dropped(umad)) return agent;
  }
}
