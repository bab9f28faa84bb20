// The table of requests on the control socket. Each group of requests has a file in this directory.
//
// A query changes nothing, and runs on a query worker. handle_query() builds its reply as a plain
// struct through a SnapshotReader, and requests.cpp serialises it to JSON. A command starts on the
// routing thread: handle_command() keeps the client and may respond later. An exception from either
// is sent to the client as an error.
#pragma once

#include "control/control_connection.hpp"
#include "control/functions.hpp"
#include "control/messages.hpp"
#include "control/probe.hpp"
#include "control/reach.hpp"
#include "control/tenants.hpp"
#include "daemon/api/snapshot_reader.hpp"

namespace madtun {

using Requests =
    std::tuple<StatusRequest, VfListRequest, VfShowRequest, ConnectionsRequest, ClaimsRequest,
               GroupsRequest, StatsRequest, ClosedConnectionsRequest, ExplainRequest, DoctorRequest,
               VfAddRequest, VfSetRequest, VfDelRequest, ReloadRequest, TraceRequest,
               VfSuspendRequest, VfResumeRequest, VfExportRequest, VfApplyRequest,
               ProbeStartRequest, ProbeReportRequest, PciListRequest, UsageRequest, ReachRequest,
               VfWaitRequest, VfLeaseRequest>;

ServiceStatus handle_query(const SnapshotReader& reader, const StatusRequest& request);
VfList handle_query(const SnapshotReader& reader, const VfListRequest& request);
VfDetails handle_query(const SnapshotReader& reader, const VfShowRequest& request);
VfWaitReply handle_query(const SnapshotReader& reader, const VfWaitRequest& request);
VfExport handle_query(const SnapshotReader& reader, const VfExportRequest& request);
ConnectionPage handle_query(const SnapshotReader& reader, const ConnectionsRequest& request);
ClaimList handle_query(const SnapshotReader& reader, const ClaimsRequest& request);
GroupList handle_query(const SnapshotReader& reader, const GroupsRequest& request);
Stats handle_query(const SnapshotReader& reader, const StatsRequest& request);
Usage handle_query(const SnapshotReader& reader, const UsageRequest& request);
ClosedConnectionList handle_query(const SnapshotReader& reader,
                                  const ClosedConnectionsRequest& request);
ExplainReply handle_query(const SnapshotReader& reader, const ExplainRequest& request);
CheckResults handle_query(const SnapshotReader& reader, const DoctorRequest& request);
ProbeReport handle_query(const SnapshotReader& reader, const ProbeReportRequest& request);

void handle_command(Daemon& daemon, const VfAddRequest& request,
                    const ControlConnectionPtr& client);
void handle_command(Daemon& daemon, const VfLeaseRequest& request,
                    const ControlConnectionPtr& client);
void handle_command(Daemon& daemon, const VfSetRequest& request,
                    const ControlConnectionPtr& client);
void handle_command(Daemon& daemon, const VfDelRequest& request,
                    const ControlConnectionPtr& client);
void handle_command(Daemon& daemon, const VfSuspendRequest& request,
                    const ControlConnectionPtr& client);
void handle_command(Daemon& daemon, const VfResumeRequest& request,
                    const ControlConnectionPtr& client);
void handle_command(Daemon& daemon, const VfApplyRequest& request,
                    const ControlConnectionPtr& client);
void handle_command(Daemon& daemon, const ReloadRequest& request,
                    const ControlConnectionPtr& client);
void handle_command(Daemon& daemon, const TraceRequest& request,
                    const ControlConnectionPtr& client);
void handle_command(Daemon& daemon, const ReachRequest& request,
                    const ControlConnectionPtr& client);
void handle_command(Daemon& daemon, const ProbeStartRequest& request,
                    const ControlConnectionPtr& client);
void handle_command(Daemon& daemon, const PciListRequest& request,
                    const ControlConnectionPtr& client);

// A query that has this function runs only once that calls `start_query`.
void defer_query(Daemon& daemon, const VfWaitRequest& request, const ControlConnectionPtr& client,
                 WaitingClients::Handler start_query);

// Calls the handler for the request in `json`, if the client's role allows it.
void dispatch_request(Daemon& daemon, Worker& worker, const Json& json,
                      const ControlConnectionPtr& client);

}  // namespace madtun
