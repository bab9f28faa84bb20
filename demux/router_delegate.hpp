// The interface for all of the router's side effects. No method may block or re-enter the router.
#pragma once

#include "demux/connection_ending.hpp"
#include "demux/persistent_state.hpp"
#include "demux/vf/vf.hpp"

namespace madtun {

class CmSteering;
class IpoibDelegate;
struct Connection;

class RouterDelegate {
 public:
  virtual ~RouterDelegate() = default;

  // A nonzero `timeout` means that a response is expected. `sender` identifies the VF, so that a
  // slow send delays no other VF.
  virtual bool send_to_wire(const WireAddress& address, const Mad& mad, Milliseconds timeout,
                            VfId sender) = 0;
  virtual Reason send_to_guest(AttachmentId attachment, const GuestAddress& address,
                               const Mad& mad) = 0;
  // Replaces the set of methods that are received for the registration's agent key. Returns false
  // if the host has registered one of them.
  virtual bool register_methods(const Registration& registration) = 0;
  // Null while the steering module is unavailable. Call Router::set_port() after a change of this,
  // or of its generation.
  virtual CmSteering* get_cm_steering() { return nullptr; }
  // Called once, by the router's constructor. If it is null, the VFs' addresses are not served.
  virtual IpoibDelegate* get_ipoib_delegate() { return nullptr; }
  // The result must not be predictable from previous results.
  virtual uint32_t generate_random() = 0;

  virtual void record_event(const Event& event) = 0;
  // Called once for each connection. `attachment` is its process, if that is attached.
  virtual void on_connection_ended(const Vf& /*vf*/, const Connection& /*connection*/,
                                   AttachmentId /*attachment*/, ConnectionEnding /*ending*/) {}
  virtual void on_vf_changed(const Vf& vf) = 0;
  // These two update the stored copy of Router::save(), in call order. store_record() returns an
  // increasing serial number, for Router::on_stored().
  virtual uint64_t store_record(const StoredRecord& record) = 0;
  virtual void erase_record(const StoredRecord& record) = 0;
};

}  // namespace madtun
