#include "demux/sa/client/query_cache.hpp"

namespace madtun {

SaQueryCache::SaQueryCache(const Context& context) : Component(context) {
  for (uint64_t& secret : secrets_) secret = context.generate_secret();
}

void SaQueryCache::insert(const SaQuery& query, SharedResult result, Duration lifetime,
                          const Vf& charged_vf) {
  erase(query);
  const Time expiry = result->receive_time + lifetime;
  if (expiry <= context_.now ||
      !charged_vf.memory->can_allocate(charged_vf.memory->get_used_bytes()))
    return;
  auto& [key, entry] = *entries_.try_emplace(query, *this).first;
  entry.query = &key;
  entry.result = std::move(result);
  entry.set(expiry);
}

void SaQueryCache::erase_if(const std::function<bool(const SaQuery&)>& is_outdated) {
  std::erase_if(entries_, [&](const auto& entry) { return is_outdated(entry.first); });
}

void SaQueryCache::invalidate_paths(Partition partition, Guid destination) {
  Invalidations& invalidations = invalidations_[partition];
  invalidations.by_destination[destination] = context_.now;
  if (invalidations.by_destination.size() > kMaxInvalidations) invalidations = {context_.now};
}

Time SaQueryCache::get_invalidation_time(const SaQuery& query) const {
  if (query.attr_id != PathRecord::kAttribute || query.owner == VfId::none ||
      !query.has_components(PathRecord::kDgid)) {
    return Time::min();
  }
  const auto get_time = [&](const Invalidations& invalidations) {
    const auto it = invalidations.by_destination.find(query.get_path().dgid.guid);
    return it != invalidations.by_destination.end() ? it->second : invalidations.all_destinations;
  };
  Time time = Time::min();
  for (const auto& [partition, invalidations] : invalidations_) {
    if (!query.has_components(PathRecord::kPkey) || partition == query.get_path().pkey.partition())
      time = std::max(time, get_time(invalidations));
  }
  return time;
}

}  // namespace madtun
