// The history's eviction policy, its recovery after a kill, and readers that race with the writer.
#include <gtest/gtest.h>

#include <numeric>
#include <thread>

#include "history/entry.hpp"
#include "history/query.hpp"
#include "history/writer.hpp"
#include "mad/rdma_cm.hpp"
#include "mad/secrets.hpp"

namespace madtun {
namespace {

using Stream = HistoryWriter::Stream;
using Values = std::vector<uint64_t>;
constexpr size_t kRecordsPerBlock = HistoryBlock::kRecordCount;

Values make_range(uint64_t first, size_t count) {
  Values values(count);
  std::ranges::iota(values, first);
  return values;
}

// Each record has one value, in its guest TID and in every byte of its payload.
struct HistoryHarness {
  struct Result {
    Values values;
    uint64_t lost_count = 0;
  };

  explicit HistoryHarness(size_t block_count) : blocks(block_count), usable_count(block_count) {
    restart();
  }

  void restart() { writer.emplace(blocks, usable_count); }
  Stream& open_stream(std::string_view vf, uint64_t instance = 1, StreamKind kind = {}) {
    return writer->open_stream({instance, vf, std::string_view("ib"), kind});
  }
  void fill_record(Stream& stream, uint64_t value) {
    HistoryRecord& record = writer->begin_record(stream);
    record.time_us = static_cast<int64_t>(value);
    record.guest_tid = Tid(value);
    record.payload.fill(static_cast<uint8_t>(value));
  }
  void append_records(Stream& stream, uint64_t first_value, size_t count) {
    for (uint64_t value = first_value; value < first_value + count; ++value) {
      fill_record(stream, value);
      writer->commit_record(stream);
    }
  }
  Result run_query(TraceFilter filter, size_t last_count = 0, VfScope scope = {}) const {
    HistoryQuery query(HistoryReader(blocks), EntrySelector(std::move(filter), std::move(scope)),
                       last_count);
    Result result;
    for (HistoryEntry entry; query.read_next(entry);) {
      if (entry.record.kind == RecordKind::eviction) {
        result.lost_count += entry.record.get_payload<LostRecords>().count;
      } else {
        result.values.push_back(entry.record.guest_tid.value());
      }
    }
    return result;
  }

  std::vector<HistoryBlock> blocks;
  std::atomic<size_t> usable_count;
  std::optional<HistoryWriter> writer;
};

TEST(History, FloodEvictsOnlyItsOwnRecords) {
  HistoryHarness harness(64);
  harness.append_records(harness.open_stream("quiet"), 0, 20);
  harness.append_records(harness.open_stream("flood"), 0, 10'000);
  EXPECT_EQ(harness.run_query({.vf = "quiet"}).values, make_range(0, 20));
  EXPECT_EQ(harness.run_query({.vf = "quiet"}).lost_count, 0);
  const auto flood = harness.run_query({.vf = "flood"});
  EXPECT_EQ(flood.values, make_range(10'000 - 61 * kRecordsPerBlock, 61 * kRecordsPerBlock));
  EXPECT_EQ(flood.lost_count + flood.values.size(), 10'000);
}

TEST(History, EvictionIsReportedOnlyWithinTheRequestedRange) {
  HistoryHarness harness(4);
  harness.append_records(harness.open_stream("blue"), 0, 80);
  EXPECT_EQ(harness.run_query({}, 32).lost_count, 0);
  EXPECT_EQ(harness.run_query({}, 33).lost_count, 48);
  EXPECT_EQ(harness.run_query({.since_us = 60}).lost_count, 0);
  EXPECT_EQ(harness.run_query({.since_us = 60}).values, make_range(60, 20));
  EXPECT_EQ(harness.run_query({.since_us = 40}).lost_count, 48);
}

// This is the bound in docs/reference/limits.md.
TEST(History, EachStreamKeepsEightRecordsWithMaximumVfCountAndEightPorts) {
  HistoryHarness harness(count_history_blocks(size_t{128} << 20));
  const auto open_streams = [&](size_t first_instance, size_t count) {
    std::vector<Stream*> streams;
    for (size_t index = 0; index < 3 * count; ++index) {
      streams.push_back(&harness.open_stream("vf", first_instance + index / 3,
                                             static_cast<StreamKind>(index % 3)));
    }
    return streams;
  };
  for (Stream* deleted : open_streams(10'000, 500)) {
    harness.append_records(*deleted, 0, 100);
    harness.writer->close_stream(*deleted);
  }
  const std::vector<Stream*> streams = open_streams(1, 4096 + 8);
  for (Stream* stream : streams) harness.append_records(*stream, 0, 25);
  harness.append_records(*streams.front(), 25, 20'000);

  std::map<StreamLabel, size_t> record_counts;
  const HistoryReader reader(harness.blocks);
  for (uint32_t index = 0; index < harness.blocks.size() * kRecordsPerBlock; ++index)
    record_counts[harness.blocks[index / kRecordsPerBlock].label] +=
        reader.read_sequence(index) != 0;
  for (const Stream* stream : streams) ASSERT_GE(record_counts[stream->get_label()], 8);
}

TEST(History, DeletedVfsKeepAQuarterAndADeletedFloodShrinksFirst) {
  HistoryHarness harness(160);
  for (const auto& [name, count] : {std::pair("quiet", 8), {"flood", 5000}}) {
    Stream& stream = harness.open_stream(name);
    harness.append_records(stream, 0, count);
    harness.writer->close_stream(stream);
  }
  harness.append_records(harness.open_stream("running"), 0, 8000);
  EXPECT_EQ(harness.run_query({.vf = "quiet"}).values, make_range(0, 8));
  EXPECT_EQ(harness.run_query({.vf = "flood"}).values.size(), 39 * kRecordsPerBlock);
  EXPECT_EQ(harness.run_query({.vf = "running"}).values.size(), 120 * kRecordsPerBlock);
}

TEST(History, StreamsOutnumberBlocks) {
  HistoryHarness harness(2);
  const std::array streams{&harness.open_stream("a"), &harness.open_stream("b"),
                           &harness.open_stream("c")};
  for (uint64_t value = 0; value < 100; ++value) {
    harness.append_records(*streams[value % 3], value, 1);
    ASSERT_EQ(harness.run_query({}, 1).values, Values{value});
  }
}

TEST(History, NameSelectsLatestInstanceAndScopeSelectsOwnInstance) {
  HistoryHarness harness(8);
  harness.append_records(harness.open_stream("blue", 7), 1, 2);
  harness.append_records(harness.open_stream("blue", 3), 10, 1);
  EXPECT_EQ(harness.run_query({.vf = "blue"}).values, Values{10});
  EXPECT_EQ(harness.run_query({}, 0, VfScope({3})).values, Values{10});
  EXPECT_EQ(harness.run_query({.with_context = true}, 0, VfScope({3})).values, Values{10});
  EXPECT_EQ(harness.run_query({}).values, (Values{1, 2, 10}));
}

TEST(History, RestartAfterKillOmitsTornRecordAndContinuesStream) {
  for (const size_t count : {size_t{5}, 4 * kRecordsPerBlock, size_t{43}}) {
    HistoryHarness harness(4);
    Stream& stream = harness.open_stream("blue");
    harness.append_records(stream, 0, count);
    harness.fill_record(stream, 999);
    const Values surviving = harness.run_query({}).values;
    EXPECT_EQ(surviving, make_range(count - surviving.size(), surviving.size()));
    harness.restart();
    harness.append_records(harness.open_stream("blue"), count, 10);
    const auto [values, lost_count] = harness.run_query({});
    EXPECT_EQ(values, make_range(lost_count, count + 10 - lost_count));
  }
}

TEST(History, BlockWithTornLabelIsReusedAfterRestart) {
  HistoryHarness harness(3);
  harness.append_records(harness.open_stream("blue"), 0, 24);
  harness.blocks[0].first_sequence = 0;
  harness.restart();
  harness.append_records(harness.open_stream("red"), 24, 8);
  EXPECT_EQ(harness.run_query({}).values, make_range(8, 24));
}

TEST(History, DamagedRecordIsNotReturnedAsEndOrLoss) {
  HistoryHarness harness(1);
  harness.append_records(harness.open_stream("blue"), 0, 4);
  harness.blocks[0].records[1].kind = RecordKind::end;
  harness.blocks[0].records[2].kind = RecordKind::eviction;
  EXPECT_EQ(harness.run_query({}).values, (Values{0, 3}));
  EXPECT_EQ(harness.run_query({}).lost_count, 0);
}

TEST(History, ConcurrentReaderNeverGetsTornOrMislabelledRecord) {
  HistoryHarness harness(2);
  const std::jthread writer([&](const std::stop_token& stop_token) {
    const std::array streams{&harness.open_stream("", 0), &harness.open_stream("", 1),
                             &harness.open_stream("", 2)};
    for (uint64_t value = 0; !stop_token.stop_requested(); ++value)
      harness.append_records(*streams[value % 3], value, 1);
  });
  const HistoryReader reader(harness.blocks);
  for (uint32_t read_count = 0, index = 0; read_count < 100'000; index = (index + 1) % 16) {
    HistoryEntry entry;
    if (!reader.read_entry(index, reader.read_sequence(index), entry)) continue;
    ++read_count;
    const uint64_t value = entry.record.guest_tid.value();
    ASSERT_EQ(entry.record.sequence, value + 1);
    ASSERT_EQ(entry.label.instance, value % 3);
    ASSERT_EQ(entry.record.payload.front(), value % 256);
    ASSERT_EQ(entry.record.payload.back(), value % 256);
  }
}

// A history that an earlier release wrote must keep its reasons.
TEST(History, ReasonCodeDependsOnlyOnName) {
  EXPECT_EQ(hash_name("a"), 0xe40c'292c);  // A test vector of FNV-1a.
  EXPECT_EQ(get_reason_name(static_cast<uint16_t>(hash_name("no_path"))), "no_path");
  EXPECT_EQ(get_reason_name(static_cast<uint16_t>(hash_name("a"))), "unknown");
}

// The sizes are those of the PrivateData fields in the specification's chapter 12.
TEST(History, PrivateDataOfEachCmMessageIsZeroed) {
  constexpr std::pair<uint16_t, size_t> kSizes[] = {
      {UMAD_CM_ATTR_REQ, 92},   {UMAD_CM_ATTR_MRA, 222},      {UMAD_CM_ATTR_REJ, 148},
      {UMAD_CM_ATTR_REP, 196},  {UMAD_CM_ATTR_RTU, 224},      {UMAD_CM_ATTR_DREQ, 220},
      {UMAD_CM_ATTR_DREP, 224}, {UMAD_CM_ATTR_SIDR_REQ, 216}, {UMAD_CM_ATTR_SIDR_REP, 136},
      {UMAD_CM_ATTR_LAP, 168},  {UMAD_CM_ATTR_APR, 148},      {0x7777, 224}};
  for (const auto& [attribute, private_size] : kSizes) {
    Mad mad = make_cm_message(attribute, {}, {});
    std::ranges::fill(mad.writable_bytes().subspan(sizeof(MadHeader)), 0x44);
    const auto expect_zeroes = [&](size_t zero_count) {
      Octets<kMadSize> expected = mad.view<Octets<kMadSize>>(), actual;
      std::ranges::fill(std::span(expected).last(zero_count), 0);
      actual.fill(0xff);
      copy_without_secrets(mad, actual);
      EXPECT_EQ(actual, expected) << attribute;
    };
    expect_zeroes(private_size);
    if (!is_connection_request(mad.header())) continue;
    mad.view<CmReq>().service_id = make_service_id(PortSpace::tcp, 1);
    expect_zeroes(private_size);  // 0x44 is valid as `ip_version`, but not as `version`.
    mad.writable_bytes()[kMadSize - private_size + offsetof(RdmaCmHeader, version)] = 0;
    expect_zeroes(private_size - sizeof(RdmaCmHeader));
  }
}

}  // namespace
}  // namespace madtun
