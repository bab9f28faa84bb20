#include "cli/trace/flow_outcome.hpp"

#include <algorithm>
#include <format>
#include <ranges>

#include "cli/trace/record_text.hpp"
#include "history/entry.hpp"
#include "mad/names.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

using Step = Flow::Step;

uint16_t get_attribute(const Step& step) {
  return step.record->event ? uint16_t{0} : uint16_t{step.record->mad.header().attr_id};
}

bool is_rightward(const Step& step) { return step.record->is_inbound() == step.is_far; }

const Step* find_first_step(const Flow& flow, const auto& predicate) {
  const auto it = std::ranges::find_if(flow.steps, predicate);
  return it != flow.steps.end() ? &*it : nullptr;
}

const Step* find_last_step(const Flow& flow, const auto& predicate) {
  const auto last = std::ranges::find_last_if(flow.steps, predicate);
  return !last.empty() ? &last.front() : nullptr;
}

FlowOutcome make_failure(const Flow& flow, const Step& step, Lane lane, std::string summary) {
  return {true, std::move(summary), {}, static_cast<size_t>(&step - flow.steps.data()), lane};
}

std::string describe_participant(const Flow& flow, const Step& step, Lane lane) {
  const bool is_far = lane >= Lane::peer;
  if (is_far && !flow.far_end) {
    const bool is_sa_request = step.record->class_ == "SA" && flow.near_end->is_initiator;
    return std::format("the {} at {}", is_sa_request ? "SA" : "peer", format_peer(*step.record));
  }
  const std::vector<TraceRecord>& records = (is_far ? flow.far_end : flow.near_end)->records;
  const bool has_two_hosts = flow.far_end && flow.far_end->port_index != flow.near_end->port_index;
  const std::string host = has_two_hosts && records[0].host ? " on " + *records[0].host : "";
  const auto with_vf =
      std::ranges::find_if(records, [](const auto& record) { return bool{record.vf}; });
  const std::string vf = with_vf != records.end() ? "vf " + *with_vf->vf : "";
  if (lane == Lane::service || lane == Lane::peer)
    return std::format("the {}service{}{}", is_far ? "far " : "", host,
                       vf.empty() ? "" : ", for " + vf + ",");
  const auto with_process =
      std::ranges::find_if(records, [](const auto& record) { return bool{record.uid}; });
  return std::format("{} in {}{}",
                     with_process != records.end() ? format_process(*with_process) : "the guest",
                     vf, host);
}

const ReasonInfo& find_reason_info(std::string_view name) {
  for (uint8_t value = 1; value < std::to_underlying(Reason::count); ++value) {
    if (get_reason_info(Reason{value}).name == name) return get_reason_info(Reason{value});
  }
  return get_reason_info(Reason::none);
}

// For a CM request, the P_Key that matters is the one in its payload.
std::string describe_pkey(const TraceRecord& record) {
  if (record.reason != "foreign_partition" && record.reason != "limited_membership") return "";
  std::optional<Pkey> pkey = record.is_inbound() ? record.wire_pkey : std::nullopt;
  if (record.class_ == "CM" && is_connection_request(record.mad.header())) {
    pkey = is_sidr(record.mad.header()) ? record.mad.view<CmSidrReq>().pkey
                                        : record.mad.view<CmReq>().pkey;
  }
  return pkey ? " with P_Key " + to_string(*pkey) : "";
}

FlowOutcome describe_drop(const Flow& flow, const Step& step) {
  const TraceRecord& record = *step.record;
  const Lane lane = step.is_far ? Lane::peer : Lane::service;
  FlowOutcome outcome =
      make_failure(flow, step, lane,
                   std::format("{} {} the {}{}: {}", describe_participant(flow, step, lane),
                               record.verdict == "refuse" ? "refused" : "dropped",
                               flow.near_end->is_cm ? record.attribute : record.method,
                               describe_pkey(record), *record.reason));
  const ReasonInfo& info = find_reason_info(*record.reason);
  if (!info.meaning.empty())
    outcome.notes.push_back(
        std::format("{}{}{}", info.meaning, info.remedy.empty() ? "" : " ", info.remedy));
  return outcome;
}

// `request` is the last step of a message that has no response.
FlowOutcome describe_silence(const Flow& flow, const Step& request) {
  const Lane lane = get_step_path(request).destination;
  const TraceRecord& record = *request.record;
  const std::string& name = flow.near_end->is_cm ? record.attribute : record.method;
  if (record.verdict == "queue")
    return make_failure(flow, request, lane, std::format("the {} is still queued", name));
  const bool is_far_service = flow.far_end && (lane == Lane::service || lane == Lane::peer);
  return make_failure(flow, request, lane,
                      is_far_service
                          ? std::format("the {} was sent, but its receipt is not recorded", name)
                          : std::format("{} did not answer the {}",
                                        describe_participant(flow, request, lane), name));
}

// Returns the step in which a message got furthest.
const Step* find_furthest_step(const Flow& flow, const auto& is_same_message) {
  const Step* const last = find_last_step(flow, is_same_message);
  const Step* const delivery = find_last_step(
      flow, [&](const Step& step) { return is_same_message(step) && step.record->is_inbound(); });
  return delivery != nullptr ? delivery : last;
}

FlowOutcome determine_transaction_outcome(const Flow& flow) {
  const Step& first = flow.steps.front();
  const Step& last = *find_last_step(flow, [](const Step& step) { return !step.is_far; });
  const TraceRecord& record = *last.record;
  const MadHeader& header = record.mad.header();
  const bool is_refusal = record.own && !first.record->own;
  if (!record.reason && header.is_response() && !is_refusal && record.verdict != "queue") {
    const std::string duration = format_duration(last.time_us - first.time_us);
    const Status status = header.get_status_code();
    if (status == Status::ok) return {.summary = "completed in " + duration};
    return make_failure(flow, last, get_step_path(last).source,
                        std::format("the response after {} has the status \"{}\"", duration,
                                    get_status_name(status)));
  }
  const Step* const drop = find_last_step(flow, [](const Step& step) {
    return step.record->reason && step.record->reason != "no_response";
  });
  if (drop != nullptr) return describe_drop(flow, *drop);
  if (record.verdict == "answer") return {.summary = "answered by the service"};
  if (!header.expects_response() && record.verdict != "queue") return {.summary = "passed on"};
  // A timeout is always recorded, but a response that the service assembles is not.
  if (flow.near_end->is_initiator && !record.reason) return {.summary = "no failure is recorded"};
  const auto is_request = [](const Step& step) {
    return !step.record->reason && step.record->verdict != "merge" &&
           !step.record->mad.header().is_response();
  };
  const Step* const request = find_furthest_step(flow, is_request);
  return request != nullptr ? describe_silence(flow, *request)
                            : make_failure(flow, last, Lane::peer, "no response was received");
}

bool is_cm_response(const Step& request, const Step& response) {
  const uint16_t attribute = get_attribute(response);
  if (response.record->reason || response.record->event ||
      is_rightward(request) == is_rightward(response)) {
    return false;
  }
  if (attribute == UMAD_CM_ATTR_REJ) return true;
  switch (get_attribute(request)) {
    case UMAD_CM_ATTR_REQ:
      return attribute != UMAD_CM_ATTR_MRA;
    case UMAD_CM_ATTR_REP:
      return attribute == UMAD_CM_ATTR_RTU || attribute == UMAD_CM_ATTR_DREQ;
    case UMAD_CM_ATTR_DREQ:
      return attribute == UMAD_CM_ATTR_DREP || attribute == UMAD_CM_ATTR_DREQ;
    default:
      return attribute == UMAD_CM_ATTR_SIDR_REP;
  }
}

const Step* find_unanswered_step(const Flow& flow) {
  for (const uint16_t attribute :
       {UMAD_CM_ATTR_REQ, UMAD_CM_ATTR_SIDR_REQ, UMAD_CM_ATTR_REP, UMAD_CM_ATTR_DREQ}) {
    const Step* const request = find_furthest_step(flow, [&](const Step& step) {
      return get_attribute(step) == attribute && !step.record->reason;
    });
    if (request != nullptr && std::ranges::none_of(flow.steps, [&](const Step& step) {
          return is_cm_response(*request, step);
        })) {
      return request;
    }
  }
  return nullptr;
}

bool is_rejection(const Step& step) {
  const Mad& mad = step.record->mad;
  return get_attribute(step) == UMAD_CM_ATTR_REJ ||
         (get_attribute(step) == UMAD_CM_ATTR_SIDR_REP &&
          mad.view<CmSidrRep>().status != CmSidrRep::kSuccess);
}

FlowOutcome determine_connection_outcome(const Flow& flow) {
  const Step* const success = find_first_step(flow, [](const Step& step) {
    return (get_attribute(step) == UMAD_CM_ATTR_RTU ||
            get_attribute(step) == UMAD_CM_ATTR_SIDR_REP) &&
           !step.record->reason && !is_rejection(step);
  });
  const Step* const drop =
      find_first_step(flow, [](const Step& step) { return bool{step.record->reason}; });
  const Step* const end =
      find_first_step(flow, [](const Step& step) { return bool{step.record->event}; });
  const Step* const rejection = find_first_step(flow, is_rejection);
  FlowOutcome outcome;
  if (drop != nullptr && success == nullptr) {
    outcome = describe_drop(flow, *drop);
  } else if (const Step* const request = find_unanswered_step(flow)) {
    outcome = describe_silence(flow, *request);
  } else if (rejection != nullptr) {
    const Mad& mad = rejection->record->mad;
    const bool is_rej = get_attribute(*rejection) == UMAD_CM_ATTR_REJ;
    const Lane lane = get_step_path(*rejection).source;
    return make_failure(
        flow, *rejection, lane,
        std::format("{} rejected it: {}", describe_participant(flow, *rejection, lane),
                    describe_reject_code(
                        is_rej ? uint16_t{mad.view<CmRej>().reason} : mad.view<CmSidrRep>().status,
                        !is_rej)));
  } else if (success != nullptr) {
    outcome.summary = std::format(
        "{} in {}", get_attribute(*success) == UMAD_CM_ATTR_RTU ? "established" : "resolved",
        format_duration(success->time_us - flow.steps.front().time_us));
  }
  if (outcome.has_failed || end == nullptr || end->record->cause == "resolved") {
    if (outcome.summary.empty()) outcome.summary = "no failure is recorded";
    return outcome;
  }
  const std::string summary =
      std::format("{}{}{}", outcome.summary, outcome.summary.empty() ? "" : "; ",
                  end->record->detail.value_or(""));
  if (end->record->cause == "disconnected" || end->record->cause == "process_exited")
    return {.summary = summary};
  return make_failure(flow, *end, end->is_far ? Lane::peer : Lane::service, summary);
}

// The service needs several seconds to detect a silent SM, so a later fault can be the cause too.
void add_context_notes(const Flow& flow, const FlowAssembler& context, FlowOutcome& outcome) {
  constexpr int64_t kDetectionTimeUs = 30'000'000, kBacklogTimeUs = 1'000'000;
  for (const Exchange* exchange : {flow.near_end.get(), flow.far_end.get()}) {
    if (exchange == nullptr) continue;
    const std::vector<TraceRecord>& records = exchange->records;
    const int64_t start_us = records.front().get_time_since_epoch().count();
    const int64_t end_us = records.back().get_time_since_epoch().count();
    const auto delayed = std::ranges::find_if(records, [](const TraceRecord& record) {
      return record.verdict == "queue" || record.queued_us || record.reason == "queue_full";
    });
    if (delayed != records.end()) {
      const int64_t from_us = start_us - delayed->queued_us.value_or(0) - kBacklogTimeUs;
      const auto sender =
          context.find_busiest_sender(exchange->port_index, *delayed, from_us, end_us);
      if (sender.mad_count != 0) {
        outcome.notes.push_back(std::format("In the same VF, {} sent {} MADs within {}.",
                                            sender.process, sender.mad_count,
                                            format_duration(end_us - from_us)));
      }
    }
    if (!outcome.has_failed) continue;
    for (const TraceRecord* fault : context.list_faults(exchange->port_index, records.front().vf,
                                                        start_us, end_us + kDetectionTimeUs)) {
      outcome.notes.push_back(std::format(
          "At {}, {}", format_local_time(fault->get_time_since_epoch()), format_event(*fault)));
    }
  }
}

}  // namespace

StepPath get_step_path(const Flow::Step& step) {
  const TraceRecord& record = *step.record;
  const Lane guest = step.is_far ? Lane::far_guest : Lane::guest;
  const Lane service = step.is_far ? Lane::peer : Lane::service;
  const Lane peer = step.is_far ? Lane::service : Lane::peer;
  const bool is_forwarded = record.verdict == "forward";
  if (record.event || is_missing_response(record)) return {service, service};
  if (record.is_inbound()) return {peer, is_forwarded ? guest : service};
  const bool is_from_service = record.own || record.queued_us || !(record.guest_tid || record.uid);
  return {is_from_service ? service : guest, is_forwarded ? peer : service};
}

FlowOutcome determine_outcome(const Flow& flow, const FlowAssembler& context) {
  FlowOutcome outcome = flow.near_end->is_cm ? determine_connection_outcome(flow)
                                             : determine_transaction_outcome(flow);
  add_context_notes(flow, context, outcome);
  return outcome;
}

}  // namespace madtun
