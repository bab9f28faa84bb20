#include "demux/sa/request_kind.hpp"

#include "demux/sa/filter/record_filters.hpp"

namespace madtun {

SaRequestKind classify_request(const Vf& vf, const Mad& request) {
  using enum SaRequestKind;
  const MadHeader& header = request.header();
  const bool is_tenant = !vf.policy.sa_is_open;
  switch (header.method) {
    case UMAD_METHOD_REPORT_RESP:
      return report_response;
    case UMAD_METHOD_GET:
    case UMAD_SA_METHOD_GET_TABLE:
      if (!is_tenant || header.attr_id == UMAD_ATTR_CLASS_PORT_INFO) return pass_through;
      if (header.attr_id == PathRecord::kAttribute) return path;
      return has_filter(header.attr_id) ? query : unfiltered_query;
    case UMAD_SA_METHOD_GET_MULTI:
    case UMAD_SA_METHOD_GET_TRACE_TABLE:
      return is_tenant ? unfiltered_query : pass_through;
    case UMAD_METHOD_SET:
      if (header.attr_id == InformInfo::kAttribute) return subscribe;
      if (is_tenant && header.attr_id == McMemberRecord::kAttribute &&
          request.view<SaMad<McMemberRecord>>().record.mgid) {
        return join;
      }
      [[fallthrough]];
    case UMAD_SA_METHOD_DELETE:
      return is_registration(header) ? write : other_write;
    default:
      return other_write;
  }
}

}  // namespace madtun
