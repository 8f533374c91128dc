; The CPU runtime: one team of threads runs all the kernels of a call.
;
; The caller's thread runs the host function, and starts each launch by giving some seats a contiguous range of tiles.
; A thread takes tiles from the front of its own range, and then from the back of those in its circle of eight seats.
; A launch is over when its tiles are done, not when every thread has arrived, so a thread without a core holds nobody
; up. A thread reads the job only while it holds tiles, which is when the job cannot change.
;
; No cache line is written by many threads: each waits on its own seat, and each circle counts its own tiles.
; `abi.py` describes the frame, and `team.py` fills in the team. Each group of fields has cache lines of its own.

%frame = type { ptr, ptr, ptr, ptr, ptr, i64, ptr, i64 }
; A counter that threads wait on, and which of them sleep.
%signal = type { i32, i32, [120 x i8] }
%seat = type {
  ; The range, as first | last << 32; the team; the seat's number; a C program's thread; the fewest tiles to take at once
  { i64, ptr, i64, i64, i64, [88 x i8] },
  %signal                             ; in the first seat of a circle, counts the circle's tiles that are not done
}
%team = type {
  { i64, ptr, ptr, i64, [96 x i8] },  ; threads, GOMP_parallel, omp_get_thread_num, the futex system call
  { ptr, ptr, ptr, [104 x i8] },      ; the job: kernel, words, frame
  %signal,                            ; counts the times that helpers were woken, and has the bits of those asleep
  { i64, [120 x i8] },                ; whether helpers are dismissed
  [0 x %seat]
}

declare i64 @syscall(i64, ...)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.ctlz.i64(i64, i1)

define internal i64 @now(i32 %clock) {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 %clock, ptr %time)
  %seconds = load i64, ptr %time
  %part = getelementptr i64, ptr %time, i64 1
  %nanoseconds = load i64, ptr %part
  %whole = mul i64 %seconds, 1000000000
  %result = add i64 %whole, %nanoseconds
  ret i64 %result
}

; Sleep (137) unless a word has changed, or wake (138) those who sleep on it with one of some bits.
define internal void @futex(ptr %team, ptr %word, i64 %operation, i32 %value, i32 %bits) {
  %field = getelementptr %team, ptr %team, i32 0, i32 0, i32 3
  %number = load i64, ptr %field
  %wide = zext i32 %value to i64
  %set = zext i32 %bits to i64
  call i64 (i64, ...) @syscall(i64 %number, ptr %word, i64 %operation, i64 %wide, ptr null, ptr null, i64 %set)
  ret void
}

; One turn of spinning, or false once it is time to sleep. That is after some hundreds of microseconds, which outlasts
; most gaps between launches. It offers the core now and then, in case the awaited thread needs it.
define internal i1 @spin(i64 %turn) {
  %patient = icmp ult i64 %turn, 8192
  br i1 %patient, label %spin, label %done
spin:
  call void @relax()
  %phase = and i64 %turn, 511
  %offer = icmp eq i64 %phase, 511
  br i1 %offer, label %yield, label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret i1 %patient
}

; Return once a signal no longer has a value.
define internal void @await(ptr %team, ptr %signal, i32 %old) {
entry:
  br label %look
look:
  %turn = phi i64 [ 0, %entry ], [ %next, %wait ], [ %turn, %sleep ]
  %value = load atomic i32, ptr %signal acquire, align 4
  %same = icmp eq i32 %value, %old
  br i1 %same, label %wait, label %done
wait:
  %next = add i64 %turn, 1
  %patient = call i1 @spin(i64 %turn)
  br i1 %patient, label %look, label %sleep
sleep:
  %sleepers = getelementptr %signal, ptr %signal, i32 0, i32 1
  atomicrmw add ptr %sleepers, i32 1 seq_cst
  call void @futex(ptr %team, ptr %signal, i64 137, i32 %old, i32 -1)
  atomicrmw sub ptr %sleepers, i32 1 seq_cst
  br label %look
done:
  ret void
}

; Add to a signal, and wake whoever awaits it.
define internal void @post(ptr %team, ptr %signal, i32 %amount) {
  atomicrmw add ptr %signal, i32 %amount seq_cst
  %field = getelementptr %signal, ptr %signal, i32 0, i32 1
  %sleepers = load atomic i32, ptr %field seq_cst, align 4
  %nobody = icmp eq i32 %sleepers, 0
  br i1 %nobody, label %done, label %wake
wake:
  call void @futex(ptr %team, ptr %signal, i64 138, i32 2147483647, i32 -1)
  br label %done
done:
  ret void
}

; The bit under which a helper sleeps. Seat 1 has one, seats 2 and 3 the next, 4 to 7 the next, and so on.
define internal i32 @bit_of(i64 %number) {
  %zeros = call i64 @llvm.ctlz.i64(i64 %number, i1 false)
  %place = sub i64 64, %zeros
  %wide = shl i64 1, %place
  %bit = trunc i64 %wide to i32
  ret i32 %bit
}

; Wake the helpers that sleep under some bits. What they are to find must have been stored.
define internal void @rouse(ptr %team, i32 %bits) {
  %wakings = getelementptr %team, ptr %team, i32 0, i32 2
  %field = getelementptr %signal, ptr %wakings, i32 0, i32 1
  fence seq_cst
  %asleep = load atomic i32, ptr %field seq_cst, align 4
  %wanted = and i32 %asleep, %bits
  %nobody = icmp eq i32 %wanted, 0
  br i1 %nobody, label %done, label %wake
wake:
  %others = xor i32 %wanted, -1
  atomicrmw and ptr %field, i32 %others seq_cst
  atomicrmw add ptr %wakings, i32 1 seq_cst
  call void @futex(ptr %team, ptr %wakings, i64 138, i32 2147483647, i32 %wanted)
  br label %done
done:
  ret void
}

define internal i64 @tiles_in(i64 %range) {
  %first = and i64 %range, 4294967295
  %last = lshr i64 %range, 32
  %count = sub i64 %last, %first
  ret i64 %count
}

; Empty one seat's range, and return how many tiles that was. A thread takes half of what is left of its own at a time,
; so that kernels see long ranges and the end stays finely divided, and a quarter of another's.
define internal i64 @empty(ptr %team, i64 %owner, i64 %me) {
entry:
  %seat = getelementptr %team, ptr %team, i32 0, i32 4, i64 %owner
  %least.field = getelementptr %seat, ptr %seat, i32 0, i32 0, i32 4
  %job = getelementptr %team, ptr %team, i32 0, i32 1
  %own = icmp eq i64 %owner, %me
  br label %look
look:
  %total = phi i64 [ 0, %entry ], [ %total, %claim ], [ %more, %run ]
  %range = load atomic i64, ptr %seat acquire, align 8
  %left = call i64 @tiles_in(i64 %range)
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %done
claim:
  %shift = select i1 %own, i64 1, i64 2
  %share = lshr i64 %left, %shift
  %least = load atomic i64, ptr %least.field monotonic, align 8
  %wanted = call i64 @llvm.umax.i64(i64 %share, i64 %least)
  %count = call i64 @llvm.umin.i64(i64 %wanted, i64 %left)
  %count.high = shl i64 %count, 32
  %without.front = add i64 %range, %count
  %without.back = sub i64 %range, %count.high
  %rest = select i1 %own, i64 %without.front, i64 %without.back
  %swap = cmpxchg ptr %seat, i64 %range, i64 %rest acquire monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  %first = and i64 %range, 4294967295
  %back = lshr i64 %rest, 32
  %start = select i1 %own, i64 %first, i64 %back
  %stop = add i64 %start, %count
  %kernel = load ptr, ptr %job
  %words.field = getelementptr ptr, ptr %job, i64 1
  %words = load ptr, ptr %words.field
  %frame.field = getelementptr ptr, ptr %job, i64 2
  %frame = load ptr, ptr %frame.field
  call void @run_tiles(ptr %frame, ptr %kernel, ptr %words, i64 %start, i64 %stop, i64 %me)
  %more = add i64 %total, %count
  br label %look
done:
  ret i64 %total
}

; Empty the ranges of one circle, starting with a given seat's.
define internal void @work(ptr %team, i64 %start, i64 %me) {
entry:
  %threads = load i64, ptr %team
  %circle = and i64 %start, -8
  %pending = getelementptr %team, ptr %team, i32 0, i32 4, i64 %circle, i32 1
  br label %visit
visit:
  %distance = phi i64 [ 0, %entry ], [ %further, %next ]
  %owner = xor i64 %start, %distance
  %exists = icmp ult i64 %owner, %threads
  br i1 %exists, label %empty, label %next
empty:
  %count = call i64 @empty(ptr %team, i64 %owner, i64 %me)
  %none = icmp eq i64 %count, 0
  br i1 %none, label %next, label %report
report:
  %narrow = trunc i64 %count to i32
  %fewer = sub i32 0, %narrow
  call void @post(ptr %team, ptr %pending, i32 %fewer)
  br label %next
next:
  %further = add i64 %distance, 1
  %again = icmp ult i64 %further, 8
  br i1 %again, label %visit, label %done
done:
  ret void
}

define internal void @run_tiles(ptr %frame, ptr %kernel, ptr %words, i64 %first, i64 %last, i64 %me) {
  %base.field = getelementptr %frame, ptr %frame, i32 0, i32 4
  %base = load ptr, ptr %base.field
  %stride.field = getelementptr %frame, ptr %frame, i32 0, i32 5
  %stride = load i64, ptr %stride.field
  %offset = mul i64 %stride, %me
  %scratch = getelementptr i8, ptr %base, i64 %offset
  call void %kernel(ptr %words, i64 %first, i64 %last, ptr %scratch)
  ret void
}

; Give each of the first `width` seats an equal part of some tiles, which is to be taken in at most about `parts`.
define internal void @deal(ptr %team, i64 %width, i64 %offset, i64 %tiles, i64 %parts) {
entry:
  %claims = mul i64 %width, %parts
  %rounded = add i64 %tiles, %claims
  %below = sub i64 %rounded, 1
  %least = udiv i64 %below, %claims
  br label %seat
seat:
  %owner = phi i64 [ 0, %entry ], [ %next, %give ]
  %first = phi i64 [ 0, %entry ], [ %last, %give ]
  %place = and i64 %owner, 7
  %opens = icmp eq i64 %place, 0
  br i1 %opens, label %circle, label %give
circle:
  %beyond = add i64 %owner, 8
  %end = call i64 @llvm.umin.i64(i64 %beyond, i64 %width)
  %end.scaled = mul i64 %tiles, %end
  %end.tile = udiv i64 %end.scaled, %width
  %count = sub i64 %end.tile, %first
  %narrow = trunc i64 %count to i32
  %pending = getelementptr %team, ptr %team, i32 0, i32 4, i64 %owner, i32 1
  store atomic i32 %narrow, ptr %pending monotonic, align 4
  br label %give
give:
  %next = add i64 %owner, 1
  %scaled = mul i64 %tiles, %next
  %last = udiv i64 %scaled, %width
  %low = add i64 %first, %offset
  %stop = add i64 %last, %offset
  %high = shl i64 %stop, 32
  %range = or i64 %high, %low
  %own = getelementptr %team, ptr %team, i32 0, i32 4, i64 %owner
  %least.field = getelementptr %seat, ptr %own, i32 0, i32 0, i32 4
  store atomic i64 %least, ptr %least.field monotonic, align 8
  store atomic i64 %range, ptr %own release, align 8
  %more = icmp ult i64 %next, %width
  br i1 %more, label %seat, label %done
done:
  ret void
}

; Return once a circle's tiles are done. If that takes more than a moment, help, since its threads may have no cores.
define internal void @finish(ptr %team, i64 %circle) {
entry:
  %pending = getelementptr %team, ptr %team, i32 0, i32 4, i64 %circle, i32 1
  br label %look
look:
  %turn = phi i64 [ 0, %entry ], [ %next, %spin ], [ %next, %help ], [ %turn, %wait ]
  %next = add i64 %turn, 1
  %left = load atomic i32, ptr %pending acquire, align 4
  %finished = icmp eq i32 %left, 0
  br i1 %finished, label %done, label %early
early:
  %is.early = icmp ult i64 %turn, 64
  br i1 %is.early, label %spin, label %late
spin:
  call void @relax()
  br label %look
late:
  %is.first = icmp eq i64 %turn, 64
  br i1 %is.first, label %help, label %wait
help:
  call void @work(ptr %team, i64 %circle, i64 0)
  br label %look
wait:
  call void @await(ptr %team, ptr %pending, i32 %left)
  br label %look
done:
  ret void
}

; Run some tiles on as many threads as they give work to. Sleepers past the next power of two are not woken.
define internal void @share(ptr %team, ptr %frame, ptr %kernel, ptr %words, i64 %offset, i64 %tiles, i64 %parts) {
entry:
  %threads = load i64, ptr %team
  %width = call i64 @llvm.umin.i64(i64 %threads, i64 %tiles)
  %job = getelementptr %team, ptr %team, i32 0, i32 1
  store ptr %kernel, ptr %job
  %words.field = getelementptr ptr, ptr %job, i64 1
  store ptr %words, ptr %words.field
  %frame.field = getelementptr ptr, ptr %job, i64 2
  store ptr %frame, ptr %frame.field
  call void @deal(ptr %team, i64 %width, i64 %offset, i64 %tiles, i64 %parts)
  %highest = sub i64 %width, 1
  %bit = call i32 @bit_of(i64 %highest)
  %lower = sub i32 %bit, 1
  %bits = or i32 %bit, %lower
  call void @rouse(ptr %team, i32 %bits)
  call void @work(ptr %team, i64 0, i64 0)
  br label %wait
wait:
  %circle = phi i64 [ 0, %entry ], [ %next, %wait ]
  call void @finish(ptr %team, i64 %circle)
  %next = add i64 %circle, 8
  %more = icmp ult i64 %next, %width
  br i1 %more, label %wait, label %done
done:
  ret void
}

; A kernel's `fine` tiles follow its others, and are the same work cut smaller. They are dealt instead if the others
; are under three for each thread, and would keep them less than 90% busy. Each range of fine tiles starts with copies and
; cold caches, so there are few ranges.
define internal void @dispatch(ptr %frame, ptr %kernel, ptr %words, i64 %tiles, i64 %fine) {
  %team.field = getelementptr %frame, ptr %frame, i32 0, i32 1
  %team = load ptr, ptr %team.field
  %has.team = icmp ne ptr %team, null
  ; From two tiles to as many as a range can count.
  %most = call i64 @llvm.umax.i64(i64 %tiles, i64 %fine)
  %above.two = sub i64 %most, 2
  %divisible = icmp ult i64 %above.two, 2147483645
  %parallel = and i1 %has.team, %divisible
  br i1 %parallel, label %choose, label %alone
choose:
  %threads = load i64, ptr %team
  %negated = sub i64 0, %tiles
  %short = srem i64 %negated, %threads
  %wrapped = add i64 %short, %threads
  %idle = urem i64 %wrapped, %threads
  %weighted = mul i64 %idle, 9
  %uneven = icmp ugt i64 %weighted, %tiles
  %finer = icmp ugt i64 %fine, %tiles
  %three.rounds = mul i64 %threads, 3
  %few = icmp ult i64 %tiles, %three.rounds
  %wanted = and i1 %uneven, %few
  %cuts = and i1 %wanted, %finer
  br i1 %cuts, label %finely, label %coarsely
finely:
  call void @share(ptr %team, ptr %frame, ptr %kernel, ptr %words, i64 %tiles, i64 %fine, i64 3)
  ret void
coarsely:
  call void @share(ptr %team, ptr %frame, ptr %kernel, ptr %words, i64 0, i64 %tiles, i64 32)
  ret void
alone:
  call void @run_tiles(ptr %frame, ptr %kernel, ptr %words, i64 0, i64 %tiles, i64 0)
  ret void
}

define void @stepwell_launch_v2(ptr %frame, ptr %kernel, ptr %words, i64 %tiles, i64 %fine, i64 %number) {
  %status.field = getelementptr %frame, ptr %frame, i32 0, i32 7
  %status = load i64, ptr %status.field
  %healthy = icmp eq i64 %status, 0
  %any = icmp sgt i64 %tiles, 0
  %go = and i1 %healthy, %any
  br i1 %go, label %launch, label %done
launch:
  %times.field = getelementptr %frame, ptr %frame, i32 0, i32 6
  %times = load ptr, ptr %times.field
  %untimed = icmp eq ptr %times, null
  br i1 %untimed, label %plain, label %timed
plain:
  call void @dispatch(ptr %frame, ptr %kernel, ptr %words, i64 %tiles, i64 %fine)
  br label %done
timed:
  %before = call i64 @now(i32 1)
  call void @dispatch(ptr %frame, ptr %kernel, ptr %words, i64 %tiles, i64 %fine)
  %after = call i64 @now(i32 1)
  %spent = sub i64 %after, %before
  %slot = getelementptr i64, ptr %times, i64 %number
  atomicrmw add ptr %slot, i64 %spent monotonic
  %counts.field = getelementptr ptr, ptr %frame, i64 -8
  %counts = load ptr, ptr %counts.field
  %uncounted = icmp eq ptr %counts, null
  br i1 %uncounted, label %done, label %count
count:
  %most = call i64 @llvm.umax.i64(i64 %tiles, i64 %fine)
  %place = getelementptr i64, ptr %counts, i64 %number
  store i64 %most, ptr %place
  br label %done
done:
  ret void
}

define void @stepwell_launch_v1(ptr %frame, ptr %kernel, ptr %words, i64 %tiles, i64 %number) {
  call void @stepwell_launch_v2(ptr %frame, ptr %kernel, ptr %words, i64 %tiles, i64 0, i64 %number)
  ret void
}

define void @stepwell_check_v1(ptr %frame, i8 %flag, i64 %number) {
  %status.field = getelementptr %frame, ptr %frame, i32 0, i32 7
  %status = load i64, ptr %status.field
  %healthy = icmp eq i64 %status, 0
  %holds = trunc i8 %flag to i1
  %this = select i1 %holds, i64 0, i64 %number
  %first = select i1 %healthy, i64 %this, i64 %status
  store i64 %first, ptr %status.field
  ret void
}

define void @stepwell_measure_v1(ptr %frame, ptr %values, i64 %first, i64 %count, i64 %number) {
  %status.field = getelementptr %frame, ptr %frame, i32 0, i32 7
  %status = load i64, ptr %status.field
  %healthy = icmp eq i64 %status, 0
  br i1 %healthy, label %stop, label %skip
stop:
  %symbols = getelementptr i64, ptr %frame, i64 %first
  %bytes = mul i64 %count, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %symbols, ptr %values, i64 %bytes, i1 false)
  store i64 %number, ptr %status.field
  ret void
skip:
  %resumes = icmp eq i64 %status, %number
  %next = select i1 %resumes, i64 0, i64 %status
  store i64 %next, ptr %status.field
  ret void
}

define i1 @stepwell_test_v1(ptr %frame, i8 %flag) {
  %status.field = getelementptr %frame, ptr %frame, i32 0, i32 7
  %status = load i64, ptr %status.field
  %healthy = icmp eq i64 %status, 0
  %holds = trunc i8 %flag to i1
  %both = and i1 %healthy, %holds
  ret i1 %both
}

define void @stepwell_copy_v1(ptr %frame, i64 %bytes, ptr %source, ptr %destination) {
  %healthy = call i1 @stepwell_test_v1(ptr %frame, i8 1)
  br i1 %healthy, label %copy, label %done
copy:
  call void @llvm.memcpy.p0.p0.i64(ptr %destination, ptr %source, i64 %bytes, i1 false)
  br label %done
done:
  ret void
}

define internal i1 @has_tiles(ptr %seat) {
  %range = load atomic i64, ptr %seat seq_cst, align 8
  %count = call i64 @tiles_in(i64 %range)
  %any = icmp sgt i64 %count, 0
  ret i1 %any
}

define internal i1 @is_dismissed(ptr %team) {
  %field = getelementptr %team, ptr %team, i32 0, i32 3
  %dismissed = load atomic i64, ptr %field seq_cst, align 8
  %result = icmp ne i64 %dismissed, 0
  ret i1 %result
}

; What every thread but the caller's does, until it is dismissed.
define ptr @stepwell_help(ptr %seat) {
entry:
  %team.field = getelementptr %seat, ptr %seat, i32 0, i32 0, i32 1
  %team = load ptr, ptr %team.field
  %me.field = getelementptr %seat, ptr %seat, i32 0, i32 0, i32 2
  %me = load i64, ptr %me.field
  %bit = call i32 @bit_of(i64 %me)
  %wakings = getelementptr %team, ptr %team, i32 0, i32 2
  %asleep = getelementptr %signal, ptr %wakings, i32 0, i32 1
  br label %look
look:
  %turn = phi i64 [ 0, %entry ], [ 0, %help ], [ %next, %wait ], [ 0, %tired ], [ 0, %sleep ]
  %next = add i64 %turn, 1
  %called = call i1 @has_tiles(ptr %seat)
  br i1 %called, label %help, label %idle
help:
  call void @work(ptr %team, i64 %me, i64 %me)
  br label %look
idle:
  %leave = call i1 @is_dismissed(ptr %team)
  br i1 %leave, label %done, label %wait
wait:
  %patient = call i1 @spin(i64 %turn)
  br i1 %patient, label %look, label %tired
tired:
  ; Either `rouse` sees the bit, and then changes the counter, or this sees what was stored before it.
  %seen = load atomic i32, ptr %wakings seq_cst, align 4
  atomicrmw or ptr %asleep, i32 %bit seq_cst
  %called.late = call i1 @has_tiles(ptr %seat)
  %leave.late = call i1 @is_dismissed(ptr %team)
  %needed = or i1 %called.late, %leave.late
  br i1 %needed, label %look, label %sleep
sleep:
  call void @futex(ptr %team, ptr %wakings, i64 137, i32 %seen, i32 %bit)
  br label %look
done:
  ret ptr null
}

define void @stepwell_dismiss(ptr %team) {
  %dismissed = getelementptr %team, ptr %team, i32 0, i32 3
  store atomic i64 1, ptr %dismissed release, align 8
  call void @rouse(ptr %team, i32 -1)
  ret void
}

; What each thread of an OpenMP region does.
define internal void @region(ptr %frame) {
  %team.field = getelementptr %frame, ptr %frame, i32 0, i32 1
  %team = load ptr, ptr %team.field
  %ask.field = getelementptr %team, ptr %team, i32 0, i32 0, i32 2
  %ask = load ptr, ptr %ask.field
  %me = call i32 %ask()
  %leads = icmp eq i32 %me, 0
  br i1 %leads, label %lead, label %help
lead:
  %entry = load ptr, ptr %frame
  call void %entry(ptr %frame)
  call void @stepwell_dismiss(ptr %team)
  ret void
help:
  %seat = getelementptr %team, ptr %team, i32 0, i32 4, i32 %me
  call ptr @stepwell_help(ptr %seat)
  ret void
}

; One call: on OpenMP's threads if the team names them, and otherwise with helpers that are already waiting.
define void @stepwell_run(ptr %frame) {
  %team.field = getelementptr %frame, ptr %frame, i32 0, i32 1
  %team = load ptr, ptr %team.field
  %alone = icmp eq ptr %team, null
  br i1 %alone, label %direct, label %together
together:
  %fork.field = getelementptr %team, ptr %team, i32 0, i32 0, i32 1
  %fork = load ptr, ptr %fork.field
  %own = icmp eq ptr %fork, null
  br i1 %own, label %direct, label %openmp
openmp:
  %dismissed = getelementptr %team, ptr %team, i32 0, i32 3
  store i64 0, ptr %dismissed
  %threads = load i64, ptr %team
  %count = trunc i64 %threads to i32
  call void %fork(ptr @region, ptr %frame, i32 %count, i32 0)
  ret void
direct:
  %entry = load ptr, ptr %frame
  call void %entry(ptr %frame)
  ret void
}
