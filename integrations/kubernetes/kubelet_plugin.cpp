#include "integrations/kubernetes/kubelet_plugin.hpp"

#include <dra.grpc.pb.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>
#include <registration.grpc.pb.h>

#include "integrations/kubernetes/claim_vfs.hpp"
#include "integrations/kubernetes/log.hpp"

namespace madtun {
namespace {

namespace dra = k8s::io::kubelet::pkg::apis::dra::v1;
namespace registry = pluginregistration;

// The kubelet's timeout is 45 s, and it retries a failed call only after a minute or more.
constexpr Duration kActivationTimeout = 15s;

class RegistrationService final : public registry::Registration::Service {
  grpc::Status GetInfo(grpc::ServerContext* /*context*/, const registry::Empty* /*request*/,
                       registry::Info* info) override {
    info->set_type("DRAPlugin");
    info->set_name(kDriverName);
    info->add_services("v1.DRAPlugin");
    return grpc::Status::OK;
  }

  grpc::Status NotifyRegistrationStatus(grpc::ServerContext* /*context*/,
                                        const registry::Outcome* outcome,
                                        registry::Empty* /*reply*/) override {
    log_line(outcome->registered() ? "registered with the kubelet"
                                   : "the kubelet refuses the driver: " + outcome->error());
    return grpc::Status::OK;
  }
};

// Each claim succeeds or fails independently. The kubelet copies its error to the pod's events.
void for_each_claim(const dra::Claims& request, auto& outcomes, const auto& handle_claim) {
  for (const dra::Claims::Claim& requested : request.claims()) {
    const ClaimId claim{requested.claim_namespace(), requested.name(), requested.uid()};
    auto& outcome = outcomes[claim.uid];
    try {
      handle_claim(claim, outcome);
    } catch (const std::exception& error) {
      outcome.set_error(escape_control_characters(error.what()));
      log_line("claim " + claim.to_string() + ": " + error.what());
    }
  }
}

class DraService final : public dra::DRAPlugin::Service {
 public:
  explicit DraService(ClaimVfs& vfs) : vfs_(vfs) {}

 private:
  grpc::Status NodePrepareResources(grpc::ServerContext* /*context*/, const dra::Claims* request,
                                    dra::PreparedClaims* reply) override {
    const Time deadline = Clock::now() + kActivationTimeout;
    for_each_claim(*request, *reply->mutable_claims(), [&](const ClaimId& claim, auto& outcome) {
      for (const PreparedDevice& prepared : vfs_.prepare(claim, deadline)) {
        dra::PreparedClaims::Device& device = *outcome.add_devices();
        // A container names the request, even if one of its subrequests was chosen.
        device.add_requests(prepared.request.substr(0, prepared.request.find('/')));
        device.set_pool(prepared.pool);
        device.set_name(prepared.device);
        device.add_cdi_devices(prepared.cdi_device);
      }
    });
    return grpc::Status::OK;
  }

  grpc::Status NodeUnprepareResources(grpc::ServerContext* /*context*/, const dra::Claims* request,
                                      dra::UnpreparedClaims* reply) override {
    for_each_claim(*request, *reply->mutable_claims(),
                   [&](const ClaimId& claim, auto& /*outcome*/) { vfs_.unprepare(claim); });
    return grpc::Status::OK;
  }

  ClaimVfs& vfs_;
};

}  // namespace

struct KubeletPlugin::Services {
  explicit Services(ClaimVfs& vfs) : claims(vfs) {}

  RegistrationService registration;
  DraService claims;
  std::unique_ptr<grpc::Server> server;
};

// Only root can access the kubelet's directory, so the socket needs no authentication.
KubeletPlugin::KubeletPlugin(const std::string& socket, ClaimVfs& vfs)
    : services_(std::make_unique<Services>(vfs)) {
  services_->server = grpc::ServerBuilder()
                          .RegisterService(&services_->registration)
                          .RegisterService(&services_->claims)
                          .AddListeningPort("unix:" + socket, grpc::InsecureServerCredentials())
                          .BuildAndStart();
  if (!services_->server) throw std::runtime_error("cannot listen on " + socket);
}

KubeletPlugin::~KubeletPlugin() { services_->server->Shutdown(); }

}  // namespace madtun
