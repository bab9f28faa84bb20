#include "history/query.hpp"

#include <map>
#include <ranges>

#include "history/entry.hpp"

namespace madtun {

bool EntrySelector::may_match(const StreamLabel& label) const {
  const TraceFilter& filter = get_filter();
  if (!scope_.contains(label.instance)) return false;
  if (filter.connection_ends && label.kind != StreamKind::events) return false;
  if (filter.with_context) return true;
  if (filter.drops && label.kind != StreamKind::drops) return false;
  return filter.vf.empty() || filter.vf == label.vf.get_text() ||
         (label.kind == StreamKind::events && label.vf.get_text().empty());
}

bool EntrySelector::select_entry(HistoryEntry& entry) {
  if (entry.record.kind > RecordKind::connection_end) return false;  // The file is damaged.
  return may_match(entry.label) && redact_entry(entry) &&
         matcher_.match_record(make_filter_subject(entry, mad_));
}

HistoryQuery::HistoryQuery(const HistoryReader& reader, EntrySelector selector, size_t last_count)
    : reader_(reader), selector_(std::move(selector)) {
  const std::vector<StreamStart> starts = list_positions();
  std::ranges::sort(positions_, {}, &Position::sequence);
  count_evicted(starts, apply_filter(last_count));
}

std::vector<HistoryQuery::StreamStart> HistoryQuery::list_positions() {
  const std::string& vf = selector_.get_filter().vf;
  // A name selects the latest VF that had it. An earlier one may have been another tenant's.
  std::pair<uint64_t, uint64_t> latest_instance;  // With its sequence number first.
  for (uint32_t index = 0; index < reader_.get_block_count() && !vf.empty(); ++index) {
    const auto info = reader_.read_block_info(index);
    if (info && info->label.vf.get_text() == vf)
      latest_instance = std::max(latest_instance, {info->first_sequence, info->label.instance});
  }
  has_filtered_vf_ = vf.empty() || latest_instance.first != 0;

  std::map<StreamLabel, StreamStart> starts;
  for (uint32_t index = 0; index < reader_.get_block_count(); ++index) {
    const auto info = reader_.read_block_info(index);
    if (!info || !selector_.may_match(info->label)) continue;
    if (!vf.empty() && info->label.vf.get_text() == vf &&
        info->label.instance != latest_instance.second) {
      continue;
    }
    StreamStart& start = starts.try_emplace(info->label, *info, index).first->second;
    if (info->first_sequence < start.info.first_sequence) start = {*info, index};
    const size_t old_size = positions_.size();
    for (uint32_t offset = 0; offset < HistoryBlock::kRecordCount; ++offset) {
      const uint32_t record_index = index * HistoryBlock::kRecordCount + offset;
      if (const uint64_t sequence = reader_.read_sequence(record_index))
        positions_.push_back({sequence, record_index});
    }
    const auto current_info = reader_.read_block_info(index);
    if (!current_info || current_info->first_sequence != info->first_sequence)
      positions_.resize(old_size);  // They may be the records of another stream.
  }
  return {std::from_range, starts | std::views::values};
}

bool HistoryQuery::apply_filter(size_t last_count) {
  HistoryEntry entry;
  const auto is_match = [&](const Position& position) {
    if (reader_.read_entry(position.record_index, position.sequence, entry))
      return selector_.select_entry(entry);
    lost_count_ += last_count == 0;
    return false;
  };
  // A passive guest's ID first appears in its REP, so this pass finds the REQ's wire ID.
  if (selector_.get_filter().connection) {
    std::ranges::for_each(positions_, is_match);
    lost_count_ = 0;
  }
  std::vector<Position> matches;
  std::vector<size_t> counted_indexes;  // In `matches`, without the events that accompany MADs.
  for (const Position& position : positions_) {
    if (!is_match(position)) continue;
    if (entry.record.kind == RecordKind::mad || selector_.get_filter().connection_ends)
      counted_indexes.push_back(matches.size());
    matches.push_back(position);
  }
  positions_ = std::move(matches);
  if (last_count == 0 || counted_indexes.size() < last_count) return false;
  next_index_ = counted_indexes[counted_indexes.size() - last_count];
  return true;
}

// The time and the content of an evicted record are unknown, except that it is older than those
// that remain in its stream.
void HistoryQuery::count_evicted(const std::vector<StreamStart>& starts, bool is_full) {
  const uint64_t first_sequence = is_full ? positions_[next_index_].sequence : 0;
  for (const auto& [info, block_index] : starts) {
    if (info.earlier_count == 0 || info.first_sequence <= first_sequence) continue;
    HistoryEntry oldest;
    if (!reader_.read_entry(block_index * HistoryBlock::kRecordCount, info.first_sequence,
                            oldest) ||
        oldest.record.time_us >= selector_.get_filter().since_us) {
      lost_count_ += info.earlier_count;
    }
  }
}

bool HistoryQuery::read_next(HistoryEntry& entry) {
  for (; next_index_ < positions_.size(); ++next_index_, ++lost_count_) {
    const Position& position = positions_[next_index_];
    if (!reader_.read_entry(position.record_index, position.sequence, entry)) continue;
    if (lost_count_ != 0) break;
    ++next_index_;
    return selector_.redact_entry(entry);
  }
  if (lost_count_ == 0) return false;
  // The count depends on other VFs' traffic, and includes records that an owner may not see.
  entry = make_loss_entry(RecordKind::eviction,
                          selector_.get_scope().is_restricted() ? 0 : lost_count_);
  lost_count_ = 0;
  return true;
}

ClosedConnectionList list_closed_connections(const HistoryReader& reader, const std::string& vf,
                                             const VfScope& scope) {
  HistoryQuery query(reader, EntrySelector({.vf = vf, .connection_ends = true}, scope),
                     ClosedConnectionList::kMaxCount);
  ClosedConnectionList list{.has_vf = query.has_filtered_vf()};
  for (HistoryEntry entry; query.read_next(entry);) {
    if (entry.record.kind == RecordKind::connection_end)
      list.connections.push_back(make_closed_connection(entry));
  }
  return list;
}

}  // namespace madtun
