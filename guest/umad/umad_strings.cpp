// The libibumad calls that return the names of classes, methods, attributes and statuses.
#include <infiniband/umad_str.h>

#include "guest/umad/process.hpp"
#include "mad/names.hpp"

using namespace madtun;

namespace {

const char* get_name_or_unknown(const char* name) { return name != nullptr ? name : "<unknown>"; }

const char* get_status_text(unsigned code) {
  return get_name_or_unknown(find_status_name(Status(code)));
}

}  // namespace

MADTUN_EXPORT const char* umad_class_str(uint8_t mgmt_class) {
  constexpr const char* kFirstClasses[] = {nullptr, "Subn",   nullptr,  "SubnAdm", "Perf",
                                           "BM",    "DevMgt", "ComMgt", "SNMP"};
  if (is_smp_class(mgmt_class)) return "Subn";
  if (mgmt_class < std::size(kFirstClasses)) return get_name_or_unknown(kFirstClasses[mgmt_class]);
  if (mgmt_class > UMAD_CLASS_VENDOR_RANGE2_END) return get_name_or_unknown(nullptr);
  if (mgmt_class < UMAD_CLASS_APPLICATION_START) return "Vendor";
  return mgmt_class <= UMAD_CLASS_APPLICATION_END ? "Application" : "Vendor";
}

MADTUN_EXPORT const char* umad_method_str(uint8_t mgmt_class, uint8_t method) {
  return get_name_or_unknown(find_method_name(mgmt_class, method));
}

MADTUN_EXPORT const char* umad_attribute_str(uint8_t mgmt_class, __be16 attr_id) {
  return get_name_or_unknown(find_attribute_name(mgmt_class, be16toh(attr_id)));
}

MADTUN_EXPORT const char* umad_common_mad_status_str(__be16 status) {
  for (const unsigned field : {UMAD_STATUS_BUSY, UMAD_STATUS_REDIRECT}) {
    if ((be16toh(status) & field) != 0) return get_status_text(field);
  }
  return get_status_text(be16toh(status) & UMAD_STATUS_INVALID_FIELD_MASK);
}

MADTUN_EXPORT const char* umad_sa_mad_status_str(__be16 status) {
  return get_status_text(be16toh(status) & UMAD_STATUS_CLASS_MASK);
}
