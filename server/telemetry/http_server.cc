#include "server/telemetry/http_server.h"

#include "engine/base/status.h"
#include "httplib.h"

namespace ringfold {

HttpServer::HttpServer() : server_(std::make_unique<httplib::Server>()) {}

HttpServer::~HttpServer() {
  server_->stop();
  if (thread_.joinable()) thread_.join();
}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const std::string& host, int port,
                                                              const Pages& pages) {
  using httplib::Request, httplib::Response;
  std::unique_ptr<HttpServer> self(new HttpServer);
  httplib::Server& server = *self->server_;
  server.new_task_queue = [] { return new httplib::ThreadPool(16); };
  // An idle connection holds one of those threads, and probes must not wait long behind such.
  server.set_keep_alive_max_count(1);
  server.set_keep_alive_timeout(1);
  server.set_read_timeout(1);
  server.set_payload_max_length(0);
  // The default is SO_REUSEPORT, with which two servers would silently share a port.
  server.set_socket_options([](int socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  });
  server.Get("/metrics", [pages](const Request&, Response& response) {
    response.set_content(pages.metrics(), "text/plain; version=0.0.4; charset=utf-8");
  });
  server.Get("/healthz", [](const Request&, Response& response) {
    response.set_content("alive\n", "text/plain");
  });
  server.Get("/readyz", [pages](const Request&, Response& response) {
    const bool ready = pages.is_ready();
    response.status = ready ? httplib::OK_200 : httplib::ServiceUnavailable_503;
    response.set_content(ready ? "ready\n" : "not ready\n", "text/plain");
  });

  self->port_ =
      port == 0 ? server.bind_to_any_port(host) : (server.bind_to_port(host, port) ? port : -1);
  if (self->port_ < 0) {
    return absl::UnavailableError(absl::StrCat("cannot listen for metrics on port ", port, " of ",
                                               Quote(host),
                                               ": it is in use, or not an address of this host"));
  }
  self->thread_ = std::thread([&server] { server.listen_after_bind(); });
  server.wait_until_ready();
  return self;
}

}  // namespace ringfold
