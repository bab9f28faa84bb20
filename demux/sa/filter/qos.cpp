#include "demux/sa/filter/qos.hpp"

namespace madtun {
namespace {

// The first fields of ClassPortInfo.
struct SaCapabilities {
  static constexpr uint16_t kAttribute = UMAD_ATTR_CLASS_PORT_INFO;

  uint8_t base_ver;
  uint8_t class_ver;
  Be16 cap_mask;
  Be32 cap_mask2_resp_time;
};

}  // namespace

MaybePending<bool> is_qos_enabled(DeferredQuery& deferred, Duration lifetime) {
  return deferred.fetch(SaQuery::make_get(0, SaCapabilities()), lifetime)
      .transform([](const SaResult* result) {
        const auto& capabilities = result->response.view<SaMad<SaCapabilities>>().record;
        return (capabilities.cap_mask2_resp_time >> 5 & UMAD_SA_CAP_MASK2_IS_QOS_SUP) != 0;
      });
}

SaQuery remove_qos_components(SaQuery query) {
  PathRecord& path = query.get_path();
  // The SA rejects a query that has only one half of the service ID.
  if (query.has_components(kPathServiceId)) query.comp_mask = query.comp_mask & ~kPathServiceId;
  query.comp_mask = query.comp_mask & ~kPathQosClass;
  path.service_id = 0;
  path.qosclass_sl = static_cast<uint16_t>(path.get_sl());
  return query;
}

}  // namespace madtun
