<?xml version="1.0" encoding="UTF-8"?>
<!-- Large messages on Fast DDS. The shared-memory segment holds all the bridge's unacknowledged
     messages, and two segments fit in a container's 64 MB. Other subscribers use UDP.
     The element names are those of Fast DDS 2; the launch files translate them for Fast DDS 3. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_shm</transport_id>
      <type>SHM</type>
      <segment_size>25165824</segment_size>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>udp</transport_id>
      <type>UDPv4</type>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_messages" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_shm</transport_id>
        <transport_id>udp</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
  <!-- By default a lost fragment waits 3 s for the heartbeat that gets it resent. -->
  <data_writer profile_name="quick_repair" is_default_profile="true">
    <times>
      <heartbeatPeriod><sec>0</sec><nanosec>20000000</nanosec></heartbeatPeriod>
      <nackResponseDelay><sec>0</sec><nanosec>1000000</nanosec></nackResponseDelay>
    </times>
  </data_writer>
</profiles>
