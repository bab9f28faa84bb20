#include "integrations/kubernetes/api_server.hpp"

#include <boost/algorithm/string/trim.hpp>
#include <curl/curl.h>
#include <nlohmann/json.hpp>

#include <array>
#include <memory>

#include "os/files.hpp"

namespace madtun {
namespace {

constexpr long kRequestSeconds = 10;
constexpr long kWatchSeconds = 600;
constexpr long kNotFound = 404;

}  // namespace

// One HTTP request, with a new connection. Each pod causes only a few.
class ApiServer::Transfer {
 public:
  Transfer(const ApiServer& server, const std::string& method, const std::string& path)
      : description_(method + " " + server.url_ + path) {
    if (!curl_) throw std::bad_alloc();
    set_option(CURLOPT_URL, (server.url_ + path).c_str());
    set_option(CURLOPT_CUSTOMREQUEST, method.c_str());
    // The token is sent only to a server whose certificate the cluster's CA has signed.
    set_option(CURLOPT_PROTOCOLS_STR, "https");
    set_option(CURLOPT_CAINFO, (server.credentials_ + "/ca.crt").c_str());
    set_option(CURLOPT_CAPATH, static_cast<const char*>(nullptr));
    set_option(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set_option(CURLOPT_XOAUTH2_BEARER, read_token(server.credentials_ + "/token").c_str());
    set_option(CURLOPT_HTTPHEADER, headers_.get());
    set_option(CURLOPT_USERAGENT, "madtun-dra/" MADTUN_VERSION);
    set_option(CURLOPT_NOSIGNAL, 1L);
    set_option(CURLOPT_TIMEOUT, kRequestSeconds);
    set_option(CURLOPT_ERRORBUFFER, error_.data());
    set_option(CURLOPT_WRITEFUNCTION, &append_to_reply);
    set_option(CURLOPT_WRITEDATA, &reply_);
  }

  template <class Value>
  void set_option(CURLoption option, Value value) {
    if (const CURLcode result = curl_easy_setopt(curl_.get(), option, value)) throw_error(result);
  }

  void perform() {
    const CURLcode result = curl_easy_perform(curl_.get());
    if (result != CURLE_OK && result != CURLE_ABORTED_BY_CALLBACK) throw_error(result);
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &status_);
  }

  // A proxy, or a server without this API, also returns 404, but without the object's name.
  bool is_not_found(const std::string& name) const {
    const Json status = Json::parse(reply_, nullptr, /*allow_exceptions=*/false);
    const Json::json_pointer name_pointer("/details/name");
    return status_ == kNotFound && status.contains(name_pointer) && status.at(name_pointer) == name;
  }

  Json parse_reply() const {
    Json object = Json::parse(reply_, nullptr, /*allow_exceptions=*/false);
    if (status_ / 100 == 2 && object.is_object()) return object;
    throw std::runtime_error(description_ + ": status " + std::to_string(status_) +
                             (object.is_object() ? ": " + object.value("message", "") : ""));
  }

 private:
  // It is read for each request, since the kubelet renews it.
  static std::string read_token(const std::string& path) {
    constexpr size_t kMaxSize = 65536;
    if (const auto token = read_file(path, kMaxSize)) return boost::trim_copy(*token);
    throw std::runtime_error("cannot read " + path + ": no such file");
  }

  static size_t append_to_reply(char* data, size_t /*one*/, size_t size, void* reply) {
    static_cast<std::string*>(reply)->append(data, size);
    return size;
  }

  [[noreturn]] void throw_error(CURLcode result) const {
    throw std::runtime_error(description_ + ": " +
                             (error_[0] != 0 ? error_.data() : curl_easy_strerror(result)));
  }

  std::string description_, reply_;
  long status_ = 0;
  std::array<char, CURL_ERROR_SIZE> error_{};
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{
      curl_slist_append(nullptr, "Content-Type: application/json"), curl_slist_free_all};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_{curl_easy_init(), curl_easy_cleanup};
};

ApiServer::ApiServer(std::string url, std::string credentials)
    : url_(std::move(url)), credentials_(std::move(credentials)) {
  while (url_.ends_with('/')) url_.pop_back();
  if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) {
    throw std::runtime_error("cannot start libcurl");
  }
}

Json ApiServer::send(const std::string& method, const std::string& path, const Json& body) const {
  Transfer transfer(*this, method, path);
  if (!body.is_null()) transfer.set_option(CURLOPT_COPYPOSTFIELDS, body.dump().c_str());
  transfer.perform();
  return transfer.parse_reply();
}

Json ApiServer::get(const std::string& path) const { return send("GET", path, Json()); }

Json ApiServer::find(const std::string& path) const {
  Transfer transfer(*this, "GET", path);
  transfer.perform();
  return transfer.is_not_found(path.substr(path.rfind('/') + 1)) ? Json() : transfer.parse_reply();
}

void ApiServer::watch(const std::string& list, const std::function<void()>& on_change,
                      const std::stop_token& stop) const {
  const auto notify = +[](char* /*data*/, size_t /*one*/, size_t size, void* callback) {
    (*static_cast<const std::function<void()>*>(callback))();
    return size;
  };
  const auto should_stop = +[](void* token, curl_off_t, curl_off_t, curl_off_t, curl_off_t) -> int {
    return static_cast<const std::stop_token*>(token)->stop_requested();
  };
  Transfer transfer(*this, "GET",
                    list + "&watch=true&timeoutSeconds=" + std::to_string(kWatchSeconds));
  transfer.set_option(CURLOPT_TIMEOUT, kWatchSeconds + kRequestSeconds);
  transfer.set_option(CURLOPT_CONNECTTIMEOUT, kRequestSeconds);
  transfer.set_option(CURLOPT_TCP_KEEPALIVE, 1L);
  transfer.set_option(CURLOPT_FAILONERROR, 1L);
  transfer.set_option(CURLOPT_HEADERFUNCTION, notify);
  transfer.set_option(CURLOPT_HEADERDATA, &on_change);
  transfer.set_option(CURLOPT_WRITEFUNCTION, notify);
  transfer.set_option(CURLOPT_WRITEDATA, &on_change);
  transfer.set_option(CURLOPT_XFERINFOFUNCTION, should_stop);
  transfer.set_option(CURLOPT_XFERINFODATA, &stop);
  transfer.set_option(CURLOPT_NOPROGRESS, 0L);
  transfer.perform();
}

}  // namespace madtun
