#include "demux/vf/service_registry.hpp"

#include <ranges>

namespace madtun {

const ServiceRegistry::VfEntry& ServiceRegistry::get_vf_entry(VfId vf) const {
  static const VfEntry kEmptyEntry;
  const auto it = vfs_.find(vf);
  return it == vfs_.end() ? kEmptyEntry : it->second;
}

void ServiceRegistry::add_process(const Vf& vf, AttachmentId attachment, CmProcessId process) {
  remove_process(vf.id, find_attachment(vf, process));
  vfs_[vf.id].attachments[process] = attachment;
  by_attachment_[attachment] = process;
}

void ServiceRegistry::remove_process(VfId vf, AttachmentId attachment) {
  const CmProcessId process = find_process(attachment);
  if (!process) return;
  auto& [attachments, claims] = vfs_.at(vf);
  by_attachment_.erase(attachment);
  attachments.erase(process);
  std::erase_if(claims, [&](const auto& entry) { return entry.second.attachment == attachment; });
  if (attachments.empty()) vfs_.erase(vf);
}

void ServiceRegistry::remove_vf(VfId vf) {
  for (const auto& entry : get_vf_entry(vf).attachments) by_attachment_.erase(entry.second);
  vfs_.erase(vf);
}

AttachmentId ServiceRegistry::find_attachment(const Vf& vf, CmProcessId process) const {
  static const Mad kAnyCmMessage = make_cm_message(UMAD_CM_ATTR_REQ, {}, {});
  return process ? get_or_default(get_vf_entry(vf.id).attachments, process)
                 : vf.find_listener(kAnyCmMessage);
}

ClaimResult ServiceRegistry::claim_service(const Vf& vf, AttachmentId attachment,
                                           const ServiceClaim& claim) {
  constexpr size_t kEntryBytes = sizeof(ClaimEntry) + 64;
  if (!find_process(attachment)) return ClaimResult::not_allowed;
  if (find_claim_owner(vf.id, claim) != AttachmentId::none) return ClaimResult::in_use;
  auto& claims = vfs_.at(vf.id).claims;
  if (claims.size() >= kMaxClaims || !vf.memory->can_allocate(kEntryBytes))
    return ClaimResult::no_capacity;
  claims.emplace(claim.service_id, ClaimEntry{claim, attachment, {vf.memory, kEntryBytes}});
  return ClaimResult::accepted;
}

void ServiceRegistry::release_service(VfId vf, AttachmentId attachment, const ServiceClaim& claim) {
  if (!find_process(attachment)) return;
  auto& claims = vfs_.at(vf).claims;
  for (auto [it, end] = claims.equal_range(claim.service_id); it != end; ++it) {
    if (it->second.attachment != attachment || it->second.claim != claim) continue;
    claims.erase(it);
    return;
  }
}

AttachmentId ServiceRegistry::find_claim_owner(VfId vf, const ServiceClaim& claim) const {
  for (const ClaimEntry& entry : find_values(get_vf_entry(vf).claims, claim.service_id)) {
    if (entry.claim.overlaps(claim)) return entry.attachment;
  }
  return AttachmentId::none;
}

std::vector<ServiceClaim> ServiceRegistry::get_claims(VfId vf) const {
  return get_vf_entry(vf).claims | std::views::values | std::views::transform(&ClaimEntry::claim) |
         std::ranges::to<std::vector>();
}

}  // namespace madtun
