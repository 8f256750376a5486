<!-- Path-integral dynamics of water, with 16 beads. In a copy of this folder, run: i-pi input.xml -->
<simulation verbosity="low" threading="False">
  <total_steps> 200 </total_steps>
  <prng> <seed> 1 </seed> </prng>

  <ffdirect name="gpcalc" threaded="True">
    <pes> custom </pes>
    <pes_path> beads.py </pes_path>
    <parameters> { template: water.xyz, model: sevennet-0 } </parameters>
    <batch_size> 16 </batch_size> <!-- fastest if it is the number of beads -->
  </ffdirect>

  <system>
    <initialize nbeads="16">
      <file mode="ase"> water.xyz </file>
      <velocities mode="thermal" units="kelvin"> 300 </velocities>
    </initialize>
    <forces> <force forcefield="gpcalc"/> </forces>
    <ensemble> <temperature units="kelvin"> 300 </temperature> </ensemble>
    <motion mode="dynamics">
      <dynamics mode="nvt">
        <timestep units="femtosecond"> 0.25 </timestep>
        <thermostat mode="pile_l"> <tau units="femtosecond"> 10 </tau> </thermostat>
      </dynamics>
    </motion>
  </system>

  <output prefix="water">
    <properties filename="out" stride="1">
      [ step, conserved{electronvolt}, temperature{kelvin}, potential{electronvolt},
        kinetic_cv{electronvolt}(H), kinetic_cv{electronvolt}(O) ]
    </properties>
    <trajectory filename="bead" stride="50" format="ase"> positions </trajectory>
    <checkpoint stride="100"/>
  </output>
</simulation>
