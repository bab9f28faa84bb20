// Subnet Administration: its header, and tables of records. The records are in sa_records.hpp.
#pragma once

#include "mad/mad.hpp"

namespace madtun {

struct SaHeader {
  RmppMad rmpp;
  Be64 sm_key;
  Be16 attr_offset;  // The distance between records, in units of 8 bytes.
  Be16 reserved;
  Be64 comp_mask;  // Selects the valid fields of a request's record.
};
static_assert(sizeof(SaHeader) == kMadSize - UMAD_LEN_SA_DATA);

template <WireFormat Record>
struct SaMad {
  SaHeader sa;
  Record record;

  bool has_components(uint64_t comp_mask) const { return (sa.comp_mask & comp_mask) == comp_mask; }
};

inline bool is_sa(const MadHeader& header) { return header.mgmt_class == UMAD_CLASS_SUBN_ADM; }

inline bool is_sa_write(const MadHeader& header) {
  return header.method == UMAD_METHOD_SET || header.method == UMAD_SA_METHOD_DELETE;
}

inline bool is_sa_table(const MadHeader& header) {
  return header.method == UMAD_SA_METHOD_GET_TABLE_RESP ||
         header.method == UMAD_SA_METHOD_GET_MULTI_RESP;
}

template <WireFormat Record>
Mad make_sa_request(uint8_t method, uint64_t comp_mask, const Record& record) {
  Mad mad =
      Mad::make_request(UMAD_CLASS_SUBN_ADM, UMAD_SA_CLASS_VERSION, method, Record::kAttribute);
  auto& request = mad.view<SaMad<Record>>();
  request.sa.attr_offset = (sizeof(Record) + 7) / 8;
  request.sa.comp_mask = comp_mask;
  request.record = record;
  return mad;
}

// The complete records of a successful response: any number for a table, otherwise one.
class SaRecords {
 public:
  explicit SaRecords(const Mad& response) {
    if (response.header().get_status_code() != Status::ok || response.size() <= sizeof(SaHeader))
      return;
    data_ = response.bytes().subspan(sizeof(SaHeader));
    stride_ = is_sa_table(response.header()) ? response.view<SaHeader>().attr_offset * size_t{8}
                                             : data_.size();
  }

  size_t size() const { return stride_ == 0 ? 0 : data_.size() / stride_; }
  Bytes operator[](size_t index) const { return data_.subspan(index * stride_, stride_); }

  // Skips records shorter than `Record`.
  template <WireFormat Record, class Visit>
  void for_each(Visit visit) const {
    for (size_t index = 0; index < size(); ++index) {
      if (const auto* record = view_as<Record>((*this)[index])) visit(*record);
    }
  }

 private:
  Bytes data_;
  size_t stride_ = 0;
};

}  // namespace madtun
