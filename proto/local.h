// What a client and a server on one host use besides gRPC: see Lending and LocalCalls,
// in attention.proto.

#ifndef RINGFOLD_PROTO_LOCAL_H_
#define RINGFOLD_PROTO_LOCAL_H_

#include <string>

namespace ringfold {

// Owns a file descriptor, or none if that is negative.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Names this run of the host's kernel, or is empty if there is no /proc.
std::string BootId();
// This process's value of GetStatusResponse.host_id, or empty if it has no /proc.
std::string HostId();

// A Unix socket of `type`, with a name in the abstract namespace. After a failure, errno says why.
Descriptor ListenLocally(const std::string& name, int type);
Descriptor ConnectLocally(const std::string& name, int type);

// Both pass one short message on a SOCK_SEQPACKET socket. It may come with a descriptor.
bool SendLocally(const Descriptor& socket, const std::string& text, int fd = -1);
// The text is empty if the peer has gone.
struct LocalMessage {
  std::string text;
  Descriptor descriptor;
};
LocalMessage ReceiveLocally(const Descriptor& socket);

}  // namespace ringfold

#endif  // RINGFOLD_PROTO_LOCAL_H_
