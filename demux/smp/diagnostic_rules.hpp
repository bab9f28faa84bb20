// The rules for SMPs and performance queries. Every VF may read its own port, and the router
// responds with the VF's virtual attributes. With `diagnostics = "read"`, a VF may read the whole
// fabric. No VF may write, or act as an SM.
#pragma once

#include "demux/class_rules.hpp"

namespace madtun {

class DiagnosticRules : public ClassRules {
 public:
  using ClassRules::ClassRules;

  Verdict check_permission(const Vf& vf, const Mad& mad) const override;
  Verdict check_payload(Outbound& out) const override;
  Verdict send(Outbound& out) override;
  void explain(const Outbound& out, Explanation& explanation) const override;
  Verdict on_response(const Transaction& transaction, Inbound& in) override;

 private:
  bool is_for_local_port(const Mad& mad, const Peer& peer) const;
  bool is_virtual_attribute_query(const Outbound& out) const;
};

}  // namespace madtun
