/* A model of an entry-level cloud volume: a sync takes at least 1 ms, and at most 3,000 begin in a second.
 *
 * A seccomp filter hands each fsync and fdatasync to threads of the benchmark, which do the sync and answer
 * late. Unlike a preloaded library, it also reaches Go programs, which bypass libc. It does not see a sync
 * that is asked for in another way, such as O_DSYNC.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <semaphore.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SECOND = 1000000000, LATENCY = SECOND / 1000, GAP = SECOND / 3000, THREADS = 8 };

_Atomic int stalled; /* while this is set, no sync ends */
static int listener;
static sem_t listening;

static struct timespec book_finish_time(void) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static long last_start;
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  long now = t.tv_sec * SECOND + t.tv_nsec;
  pthread_mutex_lock(&lock);
  last_start = now > last_start + GAP ? now : last_start + GAP;
  long finish = last_start + LATENCY;
  pthread_mutex_unlock(&lock);
  return (struct timespec){finish / SECOND, finish % SECOND};
}

/* Returns 0, or a negative error number. */
static int sync_for(const struct seccomp_notif *call) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%u/fd/%d", call->pid, (int)call->data.args[0]);
  int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0) return -errno;
  int error = syscall(call->data.nr, fd) ? -errno : 0;
  close(fd);
  return error;
}

static void *answer_syncs(void *unused) {
  sem_wait(&listening);
  for (;;) {
    struct seccomp_notif call = {0};
    if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call)) continue; /* the caller was killed */
    struct timespec finish = book_finish_time();
    struct seccomp_notif_resp reply = {.id = call.id, .error = sync_for(&call)};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &finish, NULL)) {}
    while (stalled) usleep(1000);
    ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &reply);
  }
  return unused;
}

/* Slow the syncs of the calling thread and of each process that it starts. Call it once. Returns 0 or errno. */
int slow_this_thread(void) {
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fsync, 2, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fdatasync, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
  };
  /* These start first, or they would inherit the filter and wait for each other. */
  sem_init(&listening, 0, 0);
  for (int i = 0; i < THREADS; i++) pthread_create(&(pthread_t){0}, NULL, answer_syncs, NULL);

  int flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &(struct sock_fprog){5, rules});
  if (listener < 0) return errno;
  for (int i = 0; i < THREADS; i++) sem_post(&listening);
  return 0;
}
