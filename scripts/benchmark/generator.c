/* The load generator: one thread and one epoll loop, for NSQ's TCP protocol, its HTTP API and Redis Streams.
 *
 * generator.py connects the clients and calls the functions that are not static. They stop at the first
 * failure and leave its reason in `failure`. A body is its number within its topic, the time it was sent,
 * and text that follows from that number, so a consumer can check all of it without a record of what was sent.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <openssl/ssl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { PUB, MPUB, DPUB, HTTP_PUB, HTTP_MPUB, XADD };    /* generator.py's VERBS */
enum { RESPONSE, ERROR, MESSAGE };                      /* NSQ's frame types */
enum { STAMP = 16, ID = 16, MESSAGE_HEAD = 10 + ID };   /* sizes in bytes */
enum { MAX_CLIENTS = 4096, MAX_TOPICS = 1000, MAX_CHANNELS = 4, READ_SIZE = 256 << 10 };
enum { BUCKET_US = 10, BUCKETS = 1000000 };             /* of the histogram of delays */

typedef struct {
  const char *text, *headers; /* what bodies are cut from; further lines for each HTTP request */
  long text_size, least, most, verb, batches[3], window, delay_ms, requeue, topics, lead;
} Plan;

typedef struct {
  double seconds, cpu_seconds, p99_ms;
  long published, delivered, finished;
} Outcome;

typedef struct {
  char *data;
  long size, capacity;
} Buffer;

typedef struct {
  Buffer seen; /* a byte for each message */
  long delivered;
} Channel;

typedef struct {
  Channel channels[MAX_CHANNELS];
  long published, channel_count;
} Topic;

/* Compression is done in Python, which hands its result to `append`. */
typedef void Codec(const char *data, long size, Buffer *result);

typedef struct {
  int fd;
  SSL *tls;
  Codec *encode, *decode;
  Buffer in, out, unsent; /* `out` is yet to be encoded, and `unsent` is not */
  bool blocked;
  long topic, channel;                  /* a producer's next topic, or what a consumer reads */
  long commands, unanswered;            /* a producer's */
  double due, answered_at;              /* a paced producer's */
  long ready, line, entries;            /* a Redis consumer's COUNT, and its place in a reply */
} Client;

char failure[300];
static Plan plan;
static Topic topics[MAX_TOPICS];
static Client clients[MAX_CLIENTS], *producers[MAX_CLIENTS];
static long client_count, producer_count;
static long published, delivered, owed, unanswered; /* `owed` counts the deliveries still to come */
static uint32_t delays[BUCKETS];
static double now, publish_until, interval;
static long publish_limit;
static int poller;

static void fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (!*failure) vsnprintf(failure, sizeof failure, format, arguments);
  va_end(arguments);
}

static double seconds_on(clockid_t clock) {
  struct timespec t;
  clock_gettime(clock, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

/* Bytes */

static char *room(Buffer *buffer, long size) {
  if (buffer->size + size > buffer->capacity)
    buffer->data = realloc(buffer->data, buffer->capacity = 2 * (buffer->size + size));
  return buffer->data + buffer->size;
}

void append(Buffer *buffer, const char *data, long size) {
  memcpy(room(buffer, size), data, size);
  buffer->size += size;
}

static void append_format(Buffer *buffer, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  buffer->size += vsprintf(room(buffer, 256), format, arguments);
  va_end(arguments);
}

static void append_size(Buffer *buffer, uint32_t size) { append(buffer, (char *)&(uint32_t){htobe32(size)}, 4); }

static void discard(Buffer *buffer, long size) { memmove(buffer->data, buffer->data + size, buffer->size -= size); }

static uint32_t size_at(const char *data) {
  uint32_t size;
  memcpy(&size, data, 4);
  return be32toh(size);
}

/* Bodies */

static uint64_t scramble(uint64_t x) {
  x = (x + 1) * 0x9e3779b97f4a7c15;
  return (x ^ x >> 32) * 0xd6e8feb86659fd93;
}

static long below(long limit, uint32_t random) { return (uint64_t)random * limit >> 32; }

static long body_size(long topic, long number) {
  return plan.least + below(plan.most - plan.least + 1, scramble(topic << 32 | number) >> 32);
}

static const char *body_text(long topic, long number) {
  return plan.text + below(plan.text_size - plan.most, scramble(topic << 32 | number));
}

static uint32_t microseconds(double time) { return (uint64_t)(time * 1e6); }

/* The stamp is written in the letters a to p, so that no protocol mistakes it for a line's end. */
static void append_body(Buffer *out, long topic, long number, double sent) {
  uint64_t stamp = (uint64_t)microseconds(sent) << 32 | number;
  char letters[STAMP];
  for (int i = 0; i < STAMP; i++) letters[i] = 'a' + (stamp >> 4 * i & 15);
  append(out, letters, STAMP);
  append(out, body_text(topic, number), body_size(topic, number) - STAMP);
}

static void check_off(Client *c, const char *body, long size) {
  uint64_t stamp = 0;
  for (int i = 0; i < STAMP && i < size; i++) stamp |= (uint64_t)(body[i] - 'a') << 4 * i;
  long number = (uint32_t)stamp;
  if (number >= topics[c->topic].published || size != body_size(c->topic, number) ||
      memcmp(body + STAMP, body_text(c->topic, number), size - STAMP))
    return fail("t%ld delivered a body that was not published to it", c->topic);

  Channel *channel = &topics[c->topic].channels[c->channel];
  long missing = topics[c->topic].published - channel->seen.size;
  memset(room(&channel->seen, missing), 0, missing);
  channel->seen.size += missing;
  if (channel->seen.data[number]++) return fail("message %ld of t%ld arrived twice", number, c->topic);
  channel->delivered++, delivered++, owed--;

  uint32_t bucket = (microseconds(now) - (uint32_t)(stamp >> 32)) / BUCKET_US;
  delays[bucket < BUCKETS ? bucket : BUCKETS - 1]++;
}

/* Sockets */

static void watch(Client *c, int operation) {
  epoll_ctl(poller, operation, c->fd, &(struct epoll_event){EPOLLIN | (c->blocked ? EPOLLOUT : 0), {.ptr = c}});
}

static void flush(Client *c) {
  if (c->encode && c->out.size) c->encode(c->out.data, c->out.size, &c->unsent), c->out.size = 0;
  Buffer *bytes = c->encode ? &c->unsent : &c->out;
  if (!bytes->size) return;
  errno = 0;
  long sent = c->tls ? SSL_write(c->tls, bytes->data, bytes->size) : send(c->fd, bytes->data, bytes->size, 0);
  if (sent > 0) discard(bytes, sent);
  else if (errno != EAGAIN) return fail("a connection was lost: %m");
  if (c->blocked != (bytes->size > 0)) c->blocked = !c->blocked, watch(c, EPOLL_CTL_MOD);
}

static void receive(Client *c) {
  static char bytes[READ_SIZE];
  do {
    errno = 0;
    long size = c->tls ? SSL_read(c->tls, bytes, READ_SIZE) : recv(c->fd, bytes, READ_SIZE, 0);
    if (size <= 0) return errno == EAGAIN ? (void)0 : fail("a connection was closed: %m");
    if (c->decode) c->decode(bytes, size, &c->in);
    else append(&c->in, bytes, size);
  } while (c->tls && SSL_has_pending(c->tls));
}

/* Producers */

static void append_command(Buffer *out, long topic, long count, double sent) {
  long first = topics[topic].published, total = 0;
  for (long n = first; n < first + count; n++) total += body_size(topic, n);
  switch (plan.verb) {
    case PUB: append_format(out, "PUB t%ld\n", topic); break;
    case DPUB: append_format(out, "DPUB t%ld %ld\n", topic, plan.delay_ms); break;
    case MPUB:
      append_format(out, "MPUB t%ld\n", topic);
      append_size(out, 4 + 4 * count + total);
      append_size(out, count);
      break;
    case HTTP_PUB:
    case HTTP_MPUB:
      append_format(out, "POST /%s?topic=t%ld HTTP/1.1\r\n%sContent-Length: %ld\r\n\r\n",
                    plan.verb == HTTP_PUB ? "pub" : "mpub", topic, plan.headers, total + count - 1);
      break;
    case XADD:
      append_format(out, "*5\r\n$4\r\nXADD\r\n$%d\r\nt%ld\r\n$1\r\n*\r\n$1\r\nb\r\n$%ld\r\n",
                    snprintf(NULL, 0, "t%ld", topic), topic, total);
  }
  for (long n = first; n < first + count; n++) {
    if (plan.verb <= DPUB) append_size(out, body_size(topic, n));
    if (plan.verb == HTTP_MPUB && n > first) append(out, "\n", 1);
    append_body(out, topic, n, sent);
  }
  if (plan.verb == XADD) append(out, "\r\n", 2);
}

static bool too_far_ahead(Topic *topic, long count) {
  for (int i = 0; i < topic->channel_count; i++)
    if (topic->published + count - topic->channels[i].delivered > plan.lead) return true;
  return false;
}

static bool publishing(void) { return now < publish_until && published < publish_limit; }

/* Send all that the window, the lead and the pace allow. */
static void publish(Client *c) {
  long before = c->commands;
  while (c->unanswered < plan.window && c->due <= now && publishing()) {
    Topic *topic = &topics[c->topic];
    long count = plan.batches[c->commands % 3];
    if (too_far_ahead(topic, count)) break;
    /* If the last answer kept this message waiting, that wait is part of its delay. */
    append_command(&c->out, c->topic, count, interval && c->answered_at > c->due ? c->due : now);
    topic->published += count, published += count, owed += count * topic->channel_count;
    c->commands++, c->unanswered++, unanswered++;
    c->topic = (c->topic + producer_count) % plan.topics;
    c->due += interval;
  }
  if (c->commands > before) flush(c);
}

static void acknowledge(Client *c) { c->unanswered--, unanswered--, c->answered_at = now; }

/* Replies. Each of these reads what has arrived whole, and returns its size. */

static long read_frames(Client *c) {
  static Buffer finished;
  char *at = c->in.data, *end = at + c->in.size;
  for (long size; end - at >= 8 && end - at >= (size = 4L + size_at(at)); at += size) {
    char *data = at + 8, *id = data + 10;
    if (at[7] == ERROR) fail("the daemon answered %.*s", (int)size - 8, data);
    else if (at[7] == RESPONSE && *data == '_') append(&c->out, "NOP\n", 4);
    else if (at[7] == RESPONSE) acknowledge(c);
    else if (plan.requeue && data[9] == 1) append_format(&c->out, "REQ %.16s 0\n", id);
    else check_off(c, data + MESSAGE_HEAD, size - 8 - MESSAGE_HEAD), append(&finished, id, ID);
  }
  /* Real handlers finish in no fixed order, so the daemon must not gain from one. */
  while (finished.size) {
    char *id = finished.data + ID * below(finished.size / ID, scramble(delivered + finished.size));
    append(&c->out, "FIN ", 4), append(&c->out, id, ID), append(&c->out, "\n", 1);
    memmove(id, finished.data + (finished.size -= ID), ID);
  }
  return at - c->in.data;
}

static long read_http(Client *c) {
  char *at = c->in.data, *end = at + c->in.size;
  for (char *blank; (blank = memmem(at, end - at, "\r\n\r\n", 4)) && end - blank >= 6; at = blank + 6) {
    if (memcmp(blank + 4, "OK", 2)) fail("the daemon answered %.*s", (int)(end - at), at);
    acknowledge(c);
  }
  return at - c->in.data;
}

static void ask_redis(Client *c) {
  append_format(&c->out, "XREADGROUP GROUP c%ld w%d COUNT %ld BLOCK 0 STREAMS t%ld >\r\n", c->channel, c->fd,
                c->ready, c->topic);
}

/* XREADGROUP's reply has five lines that end in the count of entries, then eight lines for each entry. */
static void read_entry_line(Client *c, const char *line, long size) {
  long index = c->line++;
  if (index == 4) c->entries = atol(line + 1), append_format(&c->out, "XACK t%ld c%ld", c->topic, c->channel);
  if (index < 5) return;
  if ((index - 5) % 8 == 2) append(&c->out, " ", 1), append(&c->out, line, size);
  if ((index - 5) % 8 == 7) check_off(c, line, size);
  if (c->line == 5 + 8 * c->entries) c->line = 0, append(&c->out, "\r\n", 2), ask_redis(c);
}

static long read_redis(Client *c) {
  char *at = c->in.data, *end = at + c->in.size;
  for (char *newline; (newline = memchr(at, '\n', end - at)); at = newline + 1) {
    if (*at == '-') fail("Redis answered %.*s", (int)(newline - at), at);
    else if (c->ready && *at != ':') read_entry_line(c, at, newline - 1 - at); /* ':' answers an XACK */
    else if (!c->ready && *at != '$') acknowledge(c);
  }
  return at - c->in.data;
}

static void serve(Client *c, uint32_t events) {
  if (events & ~EPOLLOUT) {
    receive(c);
    now = seconds_on(CLOCK_MONOTONIC);
    bool http = !c->ready && (plan.verb == HTTP_PUB || plan.verb == HTTP_MPUB);
    discard(&c->in, plan.verb == XADD ? read_redis(c) : http ? read_http(c) : read_frames(c));
    if (!c->ready) publish(c);
  }
  flush(c);
}

/* What generator.py calls */

void begin(const Plan *new_plan) {
  plan = *new_plan;
  poller = epoll_create1(EPOLL_CLOEXEC);
  prctl(PR_SET_TIMERSLACK, 1); /* so that paced messages leave on time */
}

void end(void) {
  for (Client *c = clients; c < clients + client_count; c++)
    SSL_free(c->tls), free(c->in.data), free(c->out.data), free(c->unsent.data);
  for (int t = 0; t < MAX_TOPICS; t++)
    for (int i = 0; i < MAX_CHANNELS; i++) free(topics[t].channels[i].seen.data);
  memset(topics, 0, sizeof topics);
  client_count = producer_count = owed = unanswered = *failure = 0;
  close(poller);
  prctl(PR_SET_TIMERSLACK, 0); /* or the next daemon would inherit it */
}

/* Take over a blocking socket. It stays blocking until it becomes a producer or a consumer. */
Client *adopt(int fd, bool tls, Codec *encode, Codec *decode) {
  static SSL_CTX *context;
  Client *c = &clients[client_count++];
  *c = (Client){.fd = fd, .encode = encode, .decode = decode};
  if (tls) {
    c->tls = SSL_new(context = context ? context : SSL_CTX_new(TLS_client_method()));
    SSL_set_mode(c->tls, SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
    SSL_set_read_ahead(c->tls, 1);
    SSL_set_fd(c->tls, fd);
    if (SSL_connect(c->tls) != 1) fail("the TLS handshake failed");
  }
  return c;
}

/* Send an NSQ command, if there is one, and wait for a frame in reply. */
void converse(Client *c, const char *command, long size) {
  append(&c->out, command, size);
  flush(c);
  while (!*failure && (c->in.size < 8 || c->in.size < 4L + size_at(c->in.data))) {
    receive(c);
    if (errno == EAGAIN) fail("the daemon did not answer a greeting");
  }
  if (!*failure && c->in.data[7] == ERROR) fail("the daemon answered %.*s", (int)c->in.size - 8, c->in.data + 8);
  c->in.size = 0;
}

static void enlist(Client *c) {
  fcntl(c->fd, F_SETFL, O_NONBLOCK);
  watch(c, EPOLL_CTL_ADD);
}

void add_producer(Client *c) {
  c->topic = producer_count % plan.topics;
  producers[producer_count++] = c;
  enlist(c);
}

/* A topic's channels must be added in order. The consumer takes nothing until `set_ready`. */
void add_consumer(Client *c, long topic, long channel) {
  c->topic = topic, c->channel = channel, c->ready = -1;
  if (channel == topics[topic].channel_count) topics[topic].channel_count++, owed += topics[topic].published;
  enlist(c);
}

void set_ready(long count) {
  for (Client *c = clients; c < clients + client_count; c++) {
    if (!c->ready) continue;
    bool first = c->ready < 0;
    c->ready = count;
    if (plan.verb != XADD) append_format(&c->out, "RDY %ld\n", count);
    else if (first) ask_redis(c);
  }
}

/* Give a turn to producers that the lead or the pace held back, and return when to do so again. */
static double publish_all(void) {
  double next = now + 0.01;
  for (int i = 0; i < producer_count; i++) {
    publish(producers[i]);
    if (producers[i]->due > now && producers[i]->due < next) next = producers[i]->due;
  }
  return next;
}

static double p99_ms(void) {
  long bucket = 0;
  for (long counted = delays[0]; counted < delivered * 0.99; counted += delays[++bucket]) {}
  return (bucket + 1) * BUCKET_US / 1000.0;
}

/* Publish for `seconds` or up to `limit` messages, at `rate` commands a second or else flat out.
 * Then go on until all is acknowledged and delivered, or until `timeout` seconds have passed in all. */
void run(double seconds, long limit, double rate, double timeout, Outcome *outcome) {
  memset(delays, 0, sizeof delays);
  double cpu = seconds_on(CLOCK_THREAD_CPUTIME_ID), started = now = seconds_on(CLOCK_MONOTONIC);
  published = delivered = 0, publish_until = now + seconds, publish_limit = limit;
  interval = rate ? producer_count / rate : 0;
  for (int i = 0; i < producer_count; i++) producers[i]->due = now + interval * i / producer_count;
  for (int i = 0; i < client_count; i++) flush(&clients[i]);

  while (!*failure && now < started + timeout && (publishing() || unanswered || owed)) {
    struct epoll_event events[256];
    struct timespec wait = {0, (publish_all() - now) * 1e9};
    int count = epoll_pwait2(poller, events, 256, &wait, NULL);
    for (int i = 0; i < count; i++) serve(events[i].data.ptr, events[i].events);
    now = seconds_on(CLOCK_MONOTONIC);
  }
  *outcome = (Outcome){now - started, seconds_on(CLOCK_THREAD_CPUTIME_ID) - cpu, p99_ms(), published, delivered,
                       !unanswered && !owed};
}
