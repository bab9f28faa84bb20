#include "mad/secrets.hpp"

#include "mad/rdma_cm.hpp"
#include "mad/sa_records.hpp"

namespace madtun {
namespace {

struct KeyedMad {
  MadHeader header;
  Be64 key;
};

// The layout that BM, congestion control and device management share.
struct KeyInfoMad {
  RmppMad rmpp;
  Octets<28> access;  // Device management keeps its key in here.
  Be64 new_key;       // In the attribute that sets or reads the class's key.
};

struct ServiceAssociationRecord {
  static constexpr uint16_t kAttribute = UMAD_SA_ATTR_SERVICE_ASSOC_REC;

  Octets<16> key;
  Octets<64> name;
};

// A bad M_Key trap contains the rejected key, which may be valid for another port.
void mask_notice(Notice& notice) {
  if (notice.is_generic() && notice.trap == UMAD_SM_BAD_MKEY_TRAP) notice.subject.guid = {};
}

bool is_key_info(const MadHeader& header) {
  constexpr uint16_t kBKeyInfo = 0x10, kCongestionKeyInfo = 0x12;
  return (header.mgmt_class == UMAD_CLASS_BM && header.attr_id == kBKeyInfo) ||
         (header.mgmt_class == UMAD_CLASS_CONG_MGMT && header.attr_id == kCongestionKeyInfo);
}

template <WireFormat Record, class Mask>
void mask_records(Mad& mad, Mask mask) {
  if (mad.header().attr_id != Record::kAttribute) return;
  const size_t stride = std::max<size_t>(mad.view<SaHeader>().attr_offset * 8, sizeof(Record));
  const std::span<uint8_t> bytes = mad.writable_bytes();
  for (size_t offset = sizeof(SaHeader); offset < bytes.size(); offset += stride) {
    // The copy is padded, since the last record may be truncated at any offset.
    Record record{};
    const size_t size = std::min(sizeof record, bytes.size() - offset);
    std::memcpy(static_cast<void*>(&record), &bytes[offset], size);
    mask(record);
    std::memcpy(&bytes[offset], &record, size);
  }
}

// For an unknown message, the result is the end of the communication IDs.
size_t get_private_data_offset(const Mad& mad) {
  constexpr size_t kMraOffset = 34, kLapOffset = 88, kAprOffset = 108;
  // An AF_IB request has an RDMA-CM service ID and no header, and its data can match `ip_version`.
  const auto get_header_size = [&] {
    const RdmaCmHeader* const header = find_rdma_cm_header(mad);
    return header != nullptr && header->version == 0 ? sizeof(RdmaCmHeader) : 0;
  };
  switch (mad.header().attr_id) {
    case UMAD_CM_ATTR_REQ:
      return offsetof(CmReq, private_data) + get_header_size();
    case UMAD_CM_ATTR_SIDR_REQ:
      return offsetof(CmSidrReq, private_data) + get_header_size();
    case UMAD_CM_ATTR_MRA:
      return kMraOffset;
    case UMAD_CM_ATTR_REJ:
      return offsetof(CmRej, private_data);
    case UMAD_CM_ATTR_REP:
      return offsetof(CmRep, private_data);
    case UMAD_CM_ATTR_DREQ:
      return sizeof(CmDreq);
    case UMAD_CM_ATTR_SIDR_REP:
      return offsetof(CmSidrRep, private_data);
    case UMAD_CM_ATTR_LAP:
      return kLapOffset;
    case UMAD_CM_ATTR_APR:
      return kAprOffset;
    default:
      return sizeof(CmIds);
  }
}

}  // namespace

void copy_without_secrets(const Mad& mad, Octets<kMadSize>& output) {
  const uint8_t mgmt_class = mad.header().mgmt_class;
  const auto& input = mad.view<Octets<kMadSize>>();
  if (has_oui(mgmt_class)) {
    output = input;
  } else if (mgmt_class == UMAD_CLASS_CM) {
    output = {};
    std::memcpy(output.data(), input.data(), get_private_data_offset(mad));
  } else {
    Mad masked{Bytes(input)};
    mask_keys(masked);
    output = masked.view<Octets<kMadSize>>();
  }
}

void mask_keys(Mad& mad) {
  mad.resize(std::min(mad.size(), kMadSize));
  const MadHeader header = mad.header();
  if (is_sa(header)) {
    mad.view<SaHeader>().sm_key = 0;
    mask_records<PortInfoRecord>(mad, [](auto& record) { record.port.mkey = 0; });
    mask_records<SmInfoRecord>(mad, [](auto& record) { record.sm.sm_key = 0; });
    mask_records<ServiceRecord>(mad, [](auto& record) { record.key = {}; });
    mask_records<ServiceAssociationRecord>(mad, [](auto& record) { record.key = {}; });
    mask_records<Notice>(mad, mask_notice);
  } else if (header.mgmt_class != UMAD_CLASS_CM && get_rmpp_header_size(header.mgmt_class) == 0) {
    mad.view<KeyedMad>().key = 0;
  } else if (get_rmpp_header_size(header.mgmt_class) == offsetof(KeyInfoMad, new_key)) {
    mad.view<KeyInfoMad>().access = {};
  }
  if (is_key_info(header)) mad.view<KeyInfoMad>().new_key = 0;
  if (!is_smp_class(header.mgmt_class)) return;
  // A Notice is longer than an SMP's data, but its details have the same offset.
  if (header.attr_id == Notice::kAttribute) mask_notice(mad.view<Smp<Notice>>().data);
  if (header.attr_id == UMAD_SM_ATTR_PORT_INFO) mad.view<Smp<PortInfo>>().data.mkey = 0;
  if (header.attr_id == UMAD_SM_ATTR_SM_INFO) mad.view<Smp<SmInfo>>().data.sm_key = 0;
}

}  // namespace madtun
