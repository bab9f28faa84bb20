#include "cli/trace/sources.hpp"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <deque>

#include "cli/capture/pcapng.hpp"
#include "control/json.hpp"
#include "history/entry.hpp"
#include "history/query.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

// Converts the entries of this host's history, and passes them to a sink.
class EntryConverter {
 public:
  explicit EntryConverter(RecordSink& sink) : sink_(sink) {
    std::array<char, HOST_NAME_MAX + 1> name{};
    gethostname(name.data(), name.size() - 1);
    host_ = name.data();
  }

  // Returns false if the trace has ended.
  bool pass_entry(const HistoryEntry& entry) {
    const HistoryRecord& stored = entry.record;
    if (stored.kind == RecordKind::end) {
      const auto error_line = stored.get_payload<FixedText<kMadSize>>();
      if (error_line.get_text().empty()) return false;
      const Json error = Json::parse(error_line.get_text());
      throw Failure(error.value("code", Failure::kFailed), error.value("error", ""));
    }
    if (stored.kind == RecordKind::overrun || stored.kind == RecordKind::eviction) {
      sink_.on_loss({get_unix_time_us(), stored.get_payload<LostRecords>().count,
                     to_optional_id(stored.kind == RecordKind::eviction)});
      return true;
    }
    TraceRecord record = make_trace_record(entry);
    record.host = host_;
    record.date = format_utc_date(std::chrono::microseconds(stored.time_us));
    return sink_.on_record(record, 0);
  }

 private:
  std::string format_utc_date(std::chrono::microseconds time) {
    const std::chrono::sys_seconds seconds(std::chrono::floor<std::chrono::seconds>(time));
    if (std::exchange(cached_seconds_, seconds) != seconds)
      cached_prefix_ = std::format("{:%FT%T}.", seconds);
    return std::format("{}{:06}Z", cached_prefix_, (time % 1s).count());
  }

  RecordSink& sink_;
  std::string host_;
  std::optional<std::chrono::sys_seconds> cached_seconds_;
  std::string cached_prefix_;
};

void read_history_file(const MappedHistory& history, const TraceRequest& request,
                       RecordSink& sink) {
  HistoryQuery query(history.get_reader(), EntrySelector(request.filter), request.last);
  if (!query.has_filtered_vf()) throw make_unrecorded_vf_failure(request.filter.vf);
  sink.on_start();
  EntryConverter converter(sink);
  for (HistoryEntry entry; query.read_next(entry) && converter.pass_entry(entry);) {
  }
}

// Stops early if `visit` returns false.
void read_capture(PcapngReader& reader, RecordSink& sink, const auto& visit) {
  for (;;) {
    if (!reader.has_buffered_input() && !sink.on_idle()) return;
    const std::optional<PcapngReader::Entry> entry = reader.read_entry();
    if (!entry) return;
    std::optional<TraceRecord> record = parse_record_json(entry->metadata);
    if (record && record->event.has_value() == entry->mad.empty()) {
      // The packet pads a short MAD.
      if (!record->event) record->mad = Mad(entry->mad.first(std::min(record->size, kMadSize)));
      if (!visit(*record)) return;
      continue;
    }
    const Json loss = Json::parse(entry->metadata, nullptr, /*allow_exceptions=*/false);
    try {
      if (!entry->mad.empty() || !loss.contains("time_us") || !loss.contains("lost"))
        reader.throw_block_error("has a damaged comment");
      sink.on_loss(parse_message<TraceLoss>(loss));
    } catch (const Json::exception&) {
      reader.throw_block_error("has a damaged comment");
    }
  }
}

}  // namespace

int64_t get_unix_time_us() { return std::chrono::system_clock::now().time_since_epoch() / 1us; }

void read_service_records(const Invocation& invocation, const TraceRequest& request,
                          RecordSink& sink) {
  constexpr Duration kIdleInterval = 200ms, kPastTimeout = 10s;
  if (request.past) {
    if (const auto history = MappedHistory::open_file(get_history_path(invocation.runtime_dir)))
      return read_history_file(*history, request, sink);
  }
  ControlClient client = invocation.start_request(request);
  const auto start = parse_message<TraceStart>(client.read_result());
  sink.on_start();
  if (start.absence) {
    std::println(stderr, "madtun: waiting for the VF, as {}",
                 escape_control_characters(*start.absence));
  }
  if (!request.past) std::println(stderr, "madtun: tracing");  // Every later MAD is traced.
  EntryConverter converter(sink);
  std::string input;
  do {
    const size_t old_size = input.size();
    const Time deadline = Clock::now() + (request.past ? kPastTimeout : kIdleInterval);
    if (!client.read_data(input, deadline)) throw std::runtime_error("madtund has stopped");
    if (request.past && input.size() == old_size && Clock::now() >= deadline)
      client.throw_timeout();
    size_t offset = 0;
    for (HistoryEntry entry; input.size() - offset >= sizeof entry; offset += sizeof entry) {
      std::memcpy(static_cast<void*>(&entry), &input[offset], sizeof entry);
      if (!converter.pass_entry(entry)) return;
    }
    input.erase(0, offset);
  } while (sink.on_idle());
}

void read_capture_records(const std::vector<std::string>& paths, const TraceFilter& filter,
                          RecordSink& sink) {
  std::deque<PcapngReader> readers(paths.begin(), paths.end());
  sink.on_start();
  TraceMatcher matcher(filter);
  if (paths.size() == 1 && !filter.connection) {
    read_capture(readers.front(), sink, [&](TraceRecord& record) {
      return !matcher.match_record(record) || sink.on_record(record, 0);
    });
    return;
  }
  std::deque<std::pair<TraceRecord, size_t>> records;
  for (size_t index = 0; index < readers.size(); ++index) {
    read_capture(readers[index], sink, [&](TraceRecord& record) {
      // A passive guest's ID first appears in its REP, so this pass finds the REQ's wire ID.
      if (filter.connection) matcher.match_record(record);
      records.emplace_back(std::move(record), index);
      return true;
    });
  }
  std::ranges::stable_sort(records, {}, [](const auto& entry) { return entry.first.time; });
  for (auto& [record, index] : records) {
    if (matcher.match_record(record) && !sink.on_record(record, index)) return;
  }
}

}  // namespace madtun
